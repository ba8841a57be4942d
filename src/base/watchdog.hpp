#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "base/clock.hpp"

namespace roost {

// Acts, on a thread of its own, when another thread is stuck in a call that has no timeout. It
// counts its own ticks, so time for which the whole process was stopped does not count.
class Watchdog {
 public:
  // At each tick for which the thread has been stuck, with how long that is by now.
  using OnStuck = std::function<void(Duration)>;

  // For its scope, the thread must keep calling feed(). One at a time.
  class Guard {
   public:
    explicit Guard(Watchdog& watchdog) : watchdog_(watchdog) { watchdog_.set_armed(true); }
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    ~Guard() { watchdog_.set_armed(false); }

   private:
    Watchdog& watchdog_;
  };

  explicit Watchdog(OnStuck on_stuck);

  void feed() { is_fed_ = true; }

 private:
  void set_armed(bool is_armed);
  void run(const std::stop_token& stop);

  OnStuck on_stuck_;
  std::atomic<bool> is_fed_ = false;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  bool is_armed_ = false;
  std::jthread thread_;
};

}  // namespace roost
