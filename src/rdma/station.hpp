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

// All that a process needs for buffers: its own, and channels to the owners of others. It has a
// thread of its own. Its calls are for any thread, and block.
class Station {
 public:
  // It listens at `address` from the first expose() on.
  Station(net::Address address, net::Token token, Paths paths);
  Station(const Station&) = delete;
  Station& operator=(const Station&) = delete;
  ~Station();

  const Paths& paths() const { return paths_; }
  Handle expose(Bytes memory, bool writable);
  // Several owners' at once. It returns or throws only once none is under way any more, and gives
  // the worst path that one took.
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
