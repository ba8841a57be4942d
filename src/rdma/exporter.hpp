#pragma once

#include <map>
#include <mutex>

#include "net/listener.hpp"
#include "rdma/handle.hpp"

namespace roost::rdma {

// Serves reads of registered memory from the loop's thread, straight from where it lies. The
// public functions may be called from any thread.
class Exporter {
 public:
  Exporter(net::EventLoop& loop, const net::Address& address, const net::Token& token);

  void start() { listener_.start(); }
  Handle expose(Bytes memory);
  // Reads that are under way go on, and keep the memory alive.
  void withdraw(const Handle& handle);

 private:
  void serve(const net::LinkPtr& link, const net::Frame& frame);

  net::Listener listener_;
  std::mutex mutex_;
  std::map<std::uint64_t, Bytes> buffers_;
};

}  // namespace roost::rdma
