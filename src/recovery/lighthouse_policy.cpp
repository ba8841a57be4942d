#include "recovery/lighthouse_policy.hpp"

#include <utility>

namespace roost::recovery {
namespace {

constexpr std::uint64_t silence_timeouts_to_start = 4;
// One that has lived this long did not fail for lack of a start. Without a controller, nothing else
// would reset the budget.
constexpr std::chrono::seconds stable_after{1};

}  // namespace

void LighthousePolicy::on_fault() {
  if (!is_running()) return;
  phase_ = Phase::stopped;
  actions_.emplace_back(Stop{});
}

void LighthousePolicy::tick() {
  if (!is_running()) return;
  silence_.tick();
  const std::uint64_t timeouts = silence_.has_ever_answered ? 1 : silence_timeouts_to_start;
  if (silence_.ticks < timeouts * settings_.ticks_in(settings_.silence_timeout)) return;
  actions_.emplace_back(Timeout{Cause::silent, "it did not answer within the silence timeout"});
  on_fault();
}

std::vector<LighthousePolicy::Action> LighthousePolicy::take_actions(Time now) {
  if (phase_ == Phase::stopped) {
    if (now - started_ > stable_after) budget_.reset();
    const std::optional<Time> due = budget_.spend(now);
    phase_ = due ? Phase::waiting : Phase::given_up;
    due_ = due.value_or(now);
    if (!due) actions_.emplace_back(GiveUp{});
    if (due_ > now) actions_.emplace_back(Wake{due_ - now});
  }
  if (phase_ == Phase::waiting && now >= due_) {
    phase_ = Phase::running;
    started_ = now;
    silence_ = {};
    actions_.emplace_back(Start{});
  }
  return std::exchange(actions_, {});
}

}  // namespace roost::recovery
