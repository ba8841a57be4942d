#include "referee.hpp"

#include <algorithm>
#include <ranges>

#include "base/text.hpp"

namespace roost::sim {
namespace {

template <typename... Values>
void demand(bool holds, fmt::format_string<Values...> complaint, const Values&... values) {
  if (!holds) throw Violation(format_erased(complaint.get(), fmt::make_format_args(values...)));
}

}  // namespace

const std::vector<Part>& Referee::on_part(const quorum::Attempt& attempt, Part part) {
  std::vector<Part>& parts = parts_[attempt];
  demand(std::ranges::count(parts, part.member, &Part::member) == 0,
         "replica {} reduced twice in one attempt", part.member.replica);
  demand(parts.empty() || parts.front().model.line == part.model.line,
         "the voters are at different lines of the program in round {}", attempt.round);
  parts.push_back(std::move(part));
  return parts;
}

void Referee::on_stored(const quorum::View& view) {
  if (!views_.empty()) check_verdict(views_.rbegin()->second, view);
  if (!views_.try_emplace(view.epoch, view).second) return;
  if (view.bootstrapping && histories_.insert(view.base.history).second) {
    demand(view.lost || veterans_.empty(), "nothing is lost quietly: epoch {} starts over",
           view.epoch);
    demand(view.epoch == 1 || views_.at(view.epoch - 1).voters.empty(),
           "epoch {} bootstraps a job that has voters", view.epoch);
    tips_.push_back(view.base);
  }
  on_commit_id(view.base);
  demand(view.base == newest() || (view.voters.empty() && !view.finished),
         "nothing is lost quietly: epoch {} goes back to round {} from round {}", view.epoch,
         view.base.round, newest().round);
}

// There can be several tips, since a replaced lighthouse may go on with members that were all given
// up.
void Referee::on_commit_id(const quorum::CommitId& state) {
  if (!histories_.insert(state.history).second) return;
  for (quorum::CommitId& tip : tips_) {
    for (const auto& [epoch, view] : std::views::reverse(views_)) {
      if (tip.next(epoch) != state) continue;
      check_commit({epoch, state.round});
      tip = state;
      return;
    }
  }
  throw Violation(text("one history: round {} does not follow the newest state", state.round));
}

void Referee::check_commit(const quorum::Attempt& attempt) {
  const std::vector<Part>& parts = parts_[attempt];
  demand(parts.size() == views_.at(attempt.epoch).voters.size(),
         "round {} was committed without the part of every voter", attempt.round);
  const bool has_newcomer = std::ranges::any_of(
      parts, [&](const Part& part) { return !veterans_.contains(part.member); });
  const Part& first = parts.front();
  for (const Part& part : parts) {
    demand(part.model.weights == first.model.weights,
           "one history: round {} mixes gradients of different states", attempt.round);
    demand(part.digest == first.digest, "round {} was committed with a diverged member's part",
           attempt.round);
    demand(!has_newcomer || part.model.flipped == first.model.flipped,
           "round {} has a new voter, and was not hashed in full", attempt.round);
    veterans_.insert(part.member);
  }
  if (program_.at(first.model.line) == Op::step) check_shares(attempt);
}

void Referee::check_shares(const quorum::Attempt& attempt) const {
  const quorum::View& view = views_.at(attempt.epoch);
  const bool may_lack = view.config.elastic && (view.base.round + 1 == attempt.round ||
                                                view.voters.size() < view.full_size);
  std::vector<int> times(view.config.shares);
  for (const Part& part : parts_.at(attempt)) {
    for (const std::uint32_t share : part.shares) ++times.at(share);
  }
  for (std::uint32_t share = 0; share < times.size(); ++share) {
    demand(times[share] == 1 || (times[share] == 0 && may_lack),
           "every share once: share {} is in round {} {} times", share, attempt.round,
           times[share]);
  }
}

// Checks that no member is called diverged without cause, and that a sound majority prevails.
void Referee::check_verdict(const quorum::View& before, const quorum::View& view) const {
  using quorum::Reason;
  const bool gave_up = view.ending == Reason::no_majority;
  const auto is_diverged = [](const auto& removal) { return removal.reason == Reason::diverged; };
  if (!gave_up && (view.epoch == before.epoch || std::ranges::none_of(view.removed, is_diverged))) {
    return;
  }
  const auto& parts = std::prev(parts_.lower_bound({before.epoch + 1, 0, 0}))->second;
  const auto is_sound = [](const Part& part) { return part.model.flipped == 0; };
  demand(!std::ranges::all_of(parts, is_sound), "weights were said to differ, and do not");
  int lead = 0;
  for (const Part& part : parts) {
    if (veterans_.contains(part.member)) lead += is_sound(part) ? 1 : -1;
  }
  if (lead <= 0) return;
  demand(!gave_up, "the job ended for want of a majority that it had");
  for (const quorum::Removal& removal : view.removed) {
    demand(!is_diverged(removal) ||
               !is_sound(*std::ranges::find(parts, removal.member, &Part::member)),
           "replica {} is sound, and was removed as diverged", removal.member.replica);
  }
}

void Referee::check_weights(const quorum::CommitId& state, std::uint64_t weights) {
  demand(weights_.try_emplace(state.history, weights).first->second == weights,
         "one history: two members differ at round {}", state.round);
}

}  // namespace roost::sim
