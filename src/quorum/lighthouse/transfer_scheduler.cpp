#include "quorum/lighthouse/transfer_scheduler.hpp"

#include <algorithm>

namespace roost::quorum {
namespace {

constexpr std::uint32_t max_failed_transfers = 3;
constexpr std::uint32_t max_moves_without_gain = 8;
// The first overflow may come from compiling. After a second one, loading the snapshot evidently
// takes longer than the buffer lasts.
constexpr std::uint32_t max_overflows = 2;

bool is_chosen(std::size_t index, std::size_t count) {
  return (index + 1) * max_donors / count > index * max_donors / count;
}

}  // namespace

std::vector<MemberId> choose_donors(const std::vector<MemberId>& candidates) {
  std::vector<MemberId> donors;
  for (std::size_t index = 0; index < candidates.size(); ++index) {
    if (is_chosen(index, candidates.size())) donors.push_back(candidates[index]);
  }
  return donors;
}

bool is_donor(const View& view, const MemberId& member) {
  const auto index = view.index_of(member);
  return index && is_chosen(*index, view.voters.size());
}

void TransferScheduler::on_undelivered(const TransferFailure& failure) {
  for (auto& [learner, progress] : progress_) {
    if (progress.transfer && progress.transfer->id == failure.transfer)
      progress.error = failure.error;
  }
}

void TransferScheduler::review(const Peers& learners, const View& view, Time now) {
  for (auto entry = progress_.begin(); entry != progress_.end();) {
    const bool gone = !std::ranges::binary_search(learners, entry->first, {}, &Peer::id);
    if (gone) end_transfer(entry->first, entry->second, now);
    if (gone && view.index_of(entry->first)) overflows_.erase(entry->first.replica);
    entry = gone ? progress_.erase(entry) : std::next(entry);
  }
  for (Peer* learner : learners) {
    Progress& progress = progress_[learner->id];
    if (!progress.transfer) continue;
    const LearnerStatus& learner_status = learner->report.value().learner_status;
    const auto is_voter = [&](const MemberId& donor) { return view.index_of(donor).has_value(); };
    const bool given_up =
        learner_status.transfer == progress.transfer->id && learner_status.wants_transfer;
    if (!std::ranges::all_of(progress.transfer->donors, is_voter)) {
      end_transfer(learner->id, progress, now);
    } else if (given_up || !progress.error.empty()) {
      const std::string error = given_up ? learner_status.error : progress.error;
      end_transfer(learner->id, progress, now);
      count_failure(*learner, progress, error);
    } else if (progress.held_since &&
               now - std::max(*progress.held_since, excused_until_) > hold_timeout_) {
      end_transfer(learner->id, progress, now);
      expel(
          *learner, Reason::hung,
          "the others were waiting for it to catch up; if its link is slow, raise --hang-timeout");
    }
  }
  const bool waiting = std::ranges::any_of(learners, [&](const Peer* learner) {
    return !progress_[learner->id].transfer &&
           learner->report.value().learner_status.wants_transfer;
  });
  outcome_.changed |= std::exchange(is_any_waiting_, waiting) != waiting;
}

// An empty error means that the learner's buffer has overflowed.
void TransferScheduler::count_failure(Peer& learner, Progress& progress, const std::string& error) {
  if (error.empty()) {
    // One that is still cold could not even read the snapshot and one update in time.
    const bool is_warm = learner.report.value().learner_status.warm;
    std::uint32_t& overflows = overflows_[learner.id.replica];
    overflows = is_warm ? overflows + 1 : max_overflows;
    return;
  }
  overflows_.erase(learner.id.replica);  // Nobody should wait for a link that is broken.
  if (++progress.failures > max_failed_transfers) expel(learner, Reason::cut_off, error);
}

void TransferScheduler::start(const Peers& learners, const std::vector<MemberId>& donors,
                              const JobConfig& config, const CommitId& state) {
  if (donors.empty()) return;
  for (const Peer* learner : learners) {
    Progress& progress = progress_[learner->id];
    const Report& report = learner->report.value();
    if (progress.transfer || learner->expelled || !report.learner_status.wants_transfer) continue;
    progress.transfer = {++last_id_, learner->id, report.join_request.value().heal_addresses,
                         donors};
    progress.first_round = state.round;
    // After repeated failures, try one donor at a time. The cause may have been a single donor, or
    // stripes that do not fit together.
    if (!config.striped || progress.failures > 1) {
      progress.transfer->donors = {
          donors[(learner->id.replica + progress.failures) % donors.size()]};
    }
    outcome_.changed = true;
  }
}

void TransferScheduler::start_while_idle(const Peers& learners, const Peers& voters,
                                         const View& view, const CommitId& state) {
  std::vector<MemberId> donors;
  for (const Peer* peer : voters) {
    const auto& report = peer->report;
    if (report && report->can_snapshot && report->epoch == view.epoch && report->state == state) {
      donors.push_back(peer->id);
    }
  }
  start(learners, choose_donors(donors), view.config, state);
}

void TransferScheduler::on_commit(const Peers& learners, const PeerTable& peers, const View& view,
                                  const CommitId& state, Time now) {
  if (learners.empty()) return;
  std::vector<MemberId> donors;
  donors.reserve(view.voters.size());
  for (const Voter& voter : view.voters) donors.push_back(voter.member);
  donors = choose_donors(donors);
  const auto is_preparing = [&](const MemberId& donor) {
    const Peer* peer = peers.find(donor);
    return peer != nullptr && peer->report && peer->report->preparing;
  };
  if (std::ranges::none_of(donors, is_preparing)) start(learners, donors, view.config, state);

  for (const Peer* learner : learners) {
    Progress& progress = progress_[learner->id];
    if (!progress.transfer || progress.held_since) continue;
    if (!view.config.replays && progress.first_round != state.round) {
      end_transfer(learner->id, progress, now);  // Its snapshot is out of date.
    } else if (!view.config.replays || overflows_[learner->id.replica] >= max_overflows ||
               is_falling_behind(*learner, progress, state)) {
      progress.held_since = now;
      ++holds_;
    }
  }
}

// Only a learner that moves counts. To wait for one that does not would be to wait for a hang.
bool TransferScheduler::is_falling_behind(const Peer& learner, Progress& progress,
                                          const CommitId& state) const {
  const Report& report = learner.report.value();
  if (!report.learner_status.warm || !is_following(learner)) return false;
  const std::uint64_t reached = report.state.value().round;
  if (std::exchange(progress.reached, reached).value_or(reached) == reached) return false;
  const std::uint64_t lag = state.round - reached;
  progress.moves_without_gain = lag < progress.least_lag ? 0 : progress.moves_without_gain + 1;
  progress.least_lag = std::min(progress.least_lag, lag);
  return report.learner_status.backlogged || progress.moves_without_gain >= max_moves_without_gain;
}

bool TransferScheduler::is_following(const Peer& learner) const {
  const auto progress = progress_.find(learner.id);
  const Report& report = learner.report.value();
  return progress != progress_.end() && progress->second.transfer && report.state &&
         report.learner_status.transfer == progress->second.transfer.value().id &&
         !report.learner_status.wants_transfer;
}

Peers TransferScheduler::caught_up(const Peers& learners, const CommitId& state,
                                   bool job_waits) const {
  Peers found;
  for (Peer* learner : learners) {
    if (!is_following(*learner) || !learner->holds(state)) continue;
    if (job_waits || progress_.at(learner->id).held_since ||
        learner->report.value().learner_status.warm) {
      found.push_back(learner);
    }
  }
  return found;
}

std::vector<StateTransfer> TransferScheduler::involving(const MemberId& member) const {
  std::vector<StateTransfer> found;
  // At the start nearly all members are learners, so this case must not need a search.
  if (const auto own = progress_.find(member); own != progress_.end()) {
    if (const auto& transfer = own->second.transfer) found.push_back(*transfer);
    return found;
  }
  for (const auto& [learner, progress] : progress_) {
    if (progress.transfer && std::ranges::binary_search(progress.transfer->donors, member)) {
      found.push_back(*progress.transfer);
    }
  }
  return found;
}

void TransferScheduler::end_transfer(const MemberId& learner, Progress& progress, Time now) {
  if (progress.held_since) {
    outcome_.pauses.push_back({learner, now - *progress.held_since});
    --holds_;
  }
  outcome_.changed = outcome_.changed || progress.transfer.has_value();
  progress = {.failures = progress.failures};
}

void TransferScheduler::expel(Peer& learner, Reason reason, const std::string& detail) {
  overflows_.erase(learner.id.replica);
  learner.expelled = Dismissal{reason, detail};
  outcome_.expelled.push_back({learner.id, reason, detail});
}

}  // namespace roost::quorum
