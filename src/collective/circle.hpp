#pragma once

#include <mutex>
#include <stop_token>

#include "collective/exchange.hpp"

namespace roost::collective {

// All-reduces among ranks that agree by other means on who they are. It has a thread of its own.
class Circle {
 public:
  Circle(const net::Address& address, net::Token token, bool may_use_nccl);
  Circle(const Circle&) = delete;
  Circle& operator=(const Circle&) = delete;
  ~Circle();

  const Endpoint& endpoint() const { return exchange_.endpoint(); }
  // Any thread. That of the last join(), or 0 once it has been aborted or a link has broken.
  std::uint64_t epoch();
  void abort(std::uint64_t epoch);

  // The rest is for one thread at a time.

  // Each epoch is greater than the last.
  void join(std::uint64_t epoch, std::vector<Endpoint> ranks);
  // Of floats, along the share tree. If it throws on one rank, the others must be aborted.
  void sum(const Bytes& addend, const Bytes& result);

 private:
  net::EventLoop loop_{"roost-circle"};
  Exchange exchange_;
  std::uint32_t rank_ = 0;
  std::uint32_t ranks_ = 0;
  std::uint64_t round_ = 0;

  std::mutex mutex_;
  std::uint64_t epoch_ = 0;
  std::stop_source stop_;
};

}  // namespace roost::collective
