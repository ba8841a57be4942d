#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "base/clock.hpp"

namespace roost {

// Calls back, on a thread of its own, when another thread is stuck in a call that has no timeout.
// It counts its own ticks, so time for which the whole process was stopped does not count.
class Watchdog {
 public:
  // It is called at each tick while the thread is stuck, with the time so far.
  using OnStuck = std::function<void(Duration)>;

  // Arms the watchdog. While a guard lives, its thread must keep calling feed(). There may be only
  // one at a time.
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
