#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>

#include "base/clock.hpp"

namespace roost::collective {

// Two NCCL communicators can deadlock unless all GPUs launch their work in one order. So where
// torch uses NCCL too, the thread that runs the backward pass waits here after each bucket, until
// the all-reduce's thread has launched the transfers of that bucket.
class LaunchOrder {
 public:
  // These three are for the all-reduce's thread.

  // It launches nothing more until it has that many bytes of input.
  void awaits_input(std::size_t size) {
    const std::scoped_lock lock(mutex_);
    awaited_ = size;
    changed_.notify_all();
  }
  void launches_no_more() { awaits_input(SIZE_MAX); }
  // Its launches would wait for other ranks, so it wants its input only after the backward pass.
  void decline() { awaits_input(0); }

  // Returns whether the all-reduce can take input now, without waiting for any other rank.
  bool await_consent(Duration timeout) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, timeout, [&] { return awaited_.has_value(); }) && awaited_ > 0U;
  }
  // Returns false at the timeout.
  bool await_launches(std::size_t filled, Duration timeout) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, timeout, [&] { return awaited_ > filled; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<std::size_t> awaited_;
};

}  // namespace roost::collective
