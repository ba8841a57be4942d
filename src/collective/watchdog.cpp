#include "collective/watchdog.hpp"

#include <utility>

namespace roost {
namespace {

constexpr Duration watchdog_tick = std::chrono::milliseconds(250);

}  // namespace

Watchdog::Watchdog(OnStuck on_stuck)
    : on_stuck_(std::move(on_stuck)), thread_(std::bind_front(&Watchdog::run, this)) {}

void Watchdog::set_armed(bool is_armed) {
  const std::scoped_lock lock(mutex_);
  feed();
  is_armed_ = is_armed;
  if (is_armed) changed_.notify_one();
}

// The callback runs under the lock, so it cannot run once a Guard has been destroyed.
void Watchdog::run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  Duration stuck{};
  while (changed_.wait(lock, stop, [this] { return is_armed_; }) && !stop.stop_requested()) {
    changed_.wait_for(lock, stop, watchdog_tick, [] { return false; });
    stuck = is_fed_.exchange(false) ? Duration{} : stuck + watchdog_tick;
    if (is_armed_ && stuck > Duration{}) on_stuck_(stuck);
  }
}

}  // namespace roost
