#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <optional>

#include "base/clock.hpp"
#include "roost/restart.hpp"

namespace roost::actor {

// Applies a RestartPolicy to one thing that keeps failing: whether it may start again, and when.
class RestartBudget {
 public:
  explicit RestartBudget(const RestartPolicy& policy, bool first_is_immediate = false)
      : policy_(policy), first_is_immediate_(first_is_immediate) {}

  // The time of the next start, or nothing if the budget is spent. A failure that does more harm
  // than others may count as several.
  std::optional<Time> spend(Time now, std::uint32_t cost = 1) {
    std::erase_if(restarts_, [&](Time past) { return now - past > policy_.window; });
    const std::size_t count = restarts_.size() + cost;
    if (count > policy_.budget) return std::nullopt;
    Duration pause = count == 1 && first_is_immediate_ ? Duration{} : policy_.backoff;
    for (std::size_t nth = 1; nth < count && pause < policy_.max_backoff; ++nth) pause *= 2;
    // Counted from the restart, or a long pause would carry every failure out of the window.
    const Time due = now + std::min<Duration>(pause, policy_.max_backoff);
    restarts_.resize(count, due);
    return due;
  }

  void reset() { restarts_.clear(); }
  std::size_t spent() const { return restarts_.size(); }

 private:
  RestartPolicy policy_;
  bool first_is_immediate_;
  std::deque<Time> restarts_;  // Within the policy's window.
};

}  // namespace roost::actor
