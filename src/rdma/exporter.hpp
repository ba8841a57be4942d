#pragma once

#include <map>
#include <mutex>
#include <set>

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
  // Ends reads that are under way, so that the memory may change as soon as this returns.
  void withdraw(const Handle& handle);

 private:
  struct Buffer {
    Bytes memory;
    std::set<net::LinkPtr> readers;
  };

  void serve(const net::LinkPtr& link, const net::Frame& frame);
  void forget(const net::LinkPtr& link);

  net::Listener listener_;
  std::mutex mutex_;
  std::map<std::uint64_t, Buffer> buffers_;
};

}  // namespace roost::rdma
