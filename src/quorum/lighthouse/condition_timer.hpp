#pragma once

#include <optional>

#include "base/clock.hpp"

namespace roost::quorum {

// Measures how long a condition has been true without a break.
class ConditionTimer {
 public:
  // Starts the timer when the condition is first true, and resets it when the condition is false.
  // Returns whether it has run for longer than `limit`.
  bool expired(bool condition, Duration limit, Time now) {
    if (!condition) since_.reset();
    if (condition && !since_) since_ = now;
    return since_ && now - *since_ > limit;
  }

  void reset() { since_.reset(); }
  bool is_running() const { return since_.has_value(); }

 private:
  std::optional<Time> since_;
};

}  // namespace roost::quorum
