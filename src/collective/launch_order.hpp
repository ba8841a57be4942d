#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "base/clock.hpp"

namespace roost::collective {

// Two NCCL communicators can deadlock unless all GPUs launch their work in one order. So where
// torch uses NCCL too, the thread that runs the backward pass waits here after each bucket, until
// the all-reduce's thread has launched the transfers of that bucket.
class LaunchOrder {
 public:
  // The all-reduce launches nothing more until it has that many bytes of input.
  void awaits_input(std::size_t size) {
    const std::scoped_lock lock(mutex_);
    awaited_ = size;
    changed_.notify_all();
  }
  void launches_no_more() { awaits_input(SIZE_MAX); }

  // Returns whether all ranks have agreed on the all-reduce, so that it awaits only its input.
  bool await_agreement(Duration timeout) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, timeout, [&] { return awaited_ > 0; });
  }
  // The all-reduce's own timeout bounds this wait.
  void await_launches(std::size_t filled) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return awaited_ > filled; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t awaited_ = 0;
};

}  // namespace roost::collective
