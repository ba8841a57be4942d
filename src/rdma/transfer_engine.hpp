#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "rdma/channel.hpp"
#include "rdma/exporter.hpp"

namespace roost::rdma {

// Exposes a process's own buffers, and keeps channels to the owners of other buffers. It has its
// own thread. Any thread may call it, and its calls block.
class TransferEngine {
 public:
  // It listens at `address` from the first expose() on.
  TransferEngine(net::Address address, net::Token token, Paths paths);
  TransferEngine(const TransferEngine&) = delete;
  TransferEngine& operator=(const TransferEngine&) = delete;
  ~TransferEngine();

  const Paths& paths() const { return paths_; }
  Handle expose(Bytes memory, bool writable);
  // Runs the transfers, to several owners at once. It returns or throws only when none is under way
  // any more. The result is the slowest path that one of them took.
  Path run(const std::vector<Transfer>& transfers, Duration timeout);
  void drop(const Handle& handle, Duration timeout);

 private:
  void with_channel(const net::Address& owner, Time deadline,
                    const std::function<void(Channel&)>& use);

  net::EventLoop loop_{"roost-buffers"};
  net::Address address_;
  net::Token token_;
  Paths paths_;

  std::mutex mutex_;
  std::optional<Exporter> exporter_;
  std::condition_variable returned_;
  std::map<net::Address, std::size_t> busy_;
  std::list<std::pair<net::Address, std::unique_ptr<Channel>>> idle_;  // The latest first.
};

}  // namespace roost::rdma
