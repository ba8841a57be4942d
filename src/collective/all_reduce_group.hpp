#pragma once

#include <mutex>
#include <stop_token>

#include "collective/all_reducer.hpp"

namespace roost::collective {

// A group of ranks that run all-reduces without a lighthouse, as the workers of distributed tensors
// do. The caller decides who the ranks are. The group has an event loop of its own.
class AllReduceGroup {
 public:
  AllReduceGroup(const net::Address& address, net::Token token, bool may_use_nccl);
  AllReduceGroup(const AllReduceGroup&) = delete;
  AllReduceGroup& operator=(const AllReduceGroup&) = delete;
  ~AllReduceGroup();

  const Endpoint& endpoint() const { return all_reducer_.endpoint(); }
  // Returns the epoch of the last join(), or 0 once that was aborted or a link has broken. This and
  // abort() may be called from any thread.
  std::uint64_t epoch();
  void abort(std::uint64_t epoch);

  // The rest is for one thread at a time.

  // Switches to a new set of ranks. Each epoch must be greater than the last.
  void join(std::uint64_t epoch, const std::vector<Endpoint>& ranks);
  // Sums floats along the share tree. If it throws on one rank, the caller must abort the others.
  void sum(const Bytes& addend, const Bytes& result);

 private:
  net::EventLoop loop_{"roost-allreduce"};
  AllReducer all_reducer_;
  std::uint32_t rank_ = 0;
  std::uint32_t ranks_ = 0;
  std::uint64_t round_ = 0;

  std::mutex mutex_;
  std::uint64_t epoch_ = 0;
  std::stop_source stop_;
};

}  // namespace roost::collective
