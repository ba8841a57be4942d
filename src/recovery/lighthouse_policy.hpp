#pragma once

#include <variant>
#include <vector>

#include "recovery/types.hpp"

namespace roost::recovery {

// Restarts the lighthouse in place when it dies or freezes.
class LighthousePolicy {
 public:
  struct Start {};
  struct Stop {};
  // The last action: it fails at every start on this host.
  struct GiveUp {};
  using Action = std::variant<Start, Stop, GiveUp, Timeout, Wake>;

  explicit LighthousePolicy(const Settings& settings) : settings_(settings) {}

  // The driver asks the lighthouse for a sign of life at each tick.
  void on_answer() { silence_.on_answer(); }
  void on_fault();
  // A step has been committed under it.
  void on_progress() { budget_.reset(); }
  void tick();
  std::vector<Action> take_actions(Time now);

  bool is_running() const { return phase_ == Phase::running; }

 private:
  enum class Phase : std::uint8_t { waiting, running, stopped, given_up };

  Settings settings_;
  actor::RestartBudget budget_ = fresh_budget();
  Phase phase_ = Phase::waiting;
  Time due_ = Time::min();
  Time started_;
  Silence silence_;
  std::vector<Action> actions_;
};

}  // namespace roost::recovery
