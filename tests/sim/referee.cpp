#include "referee.hpp"

#include "base/hash.hpp"
#include "base/text.hpp"

namespace roost::sim {

Weights Referee::on_apply(const quorum::task::Apply& commit, Weights before, const Sum& sum) const {
  const std::uint64_t step = commit.state.step;
  if (sum.attempt != commit.attempt) {
    throw Violation(text("one history: step {} was applied from another attempt's sum", step));
  }
  std::vector<int> times(shares_);
  for (const Gradient& gradient : sum.gradients) {
    ++times.at(gradient.share);
    if (gradient.taken_at != before) {
      throw Violation(text("one history: step {} mixes gradients of different weights", step));
    }
  }
  for (std::uint32_t share = 0; share < shares_; ++share) {
    if (times[share] == 1) continue;
    throw Violation(
        text("every share once: share {} is in step {} {} times", share, step, times[share]));
  }
  return hash_of({before, sum.attempt.epoch, step});
}

void Referee::on_stored(const quorum::View& view) const {
  if (view.ending) return;
  if (view.base.step < newest_step()) {
    throw Violation(text("nothing is lost quietly: epoch {} goes back to step {} from step {}",
                         view.epoch, view.base.step, newest_step()));
  }
}

void Referee::check_mark(const quorum::Mark& state) {
  if (state.step == 0) return;
  if (state.step > newest_step() + 1) {
    throw Violation(text("every share once: step {} was left out", newest_step() + 1));
  }
  if (marks_.try_emplace(state.step, state).first->second != state) {
    throw Violation(text("one history: step {} was committed in two ways", state.step));
  }
}

void Referee::check_state(const quorum::Mark& state, Weights weights) {
  if (weights_.try_emplace(state.history, weights).first->second != weights) {
    throw Violation(text("one history: two members differ at step {}", state.step));
  }
}

}  // namespace roost::sim
