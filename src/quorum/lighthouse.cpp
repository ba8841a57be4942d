// What the lighthouse hears and says. What it decides is in the two files beside this.

#include "quorum/lighthouse.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace roost::quorum {
namespace {

// False for the reports that a healthy round consists of.
bool needs_decision(const Report& before, const Report& after, bool job_waits) {
  return before.epoch != after.epoch || before.unreachable != after.unreachable ||
         before.leaving != after.leaving || before.silent_rank != after.silent_rank ||
         before.failed_transfers != after.failed_transfers ||
         (job_waits && before.can_snapshot != after.can_snapshot) ||
         (after.join_request &&
          (before.state != after.state || before.learner_status != after.learner_status));
}

}  // namespace

bool has_waited(std::optional<Time>& since, bool condition, Duration limit, Time now) {
  if (!condition) since.reset();
  if (condition && !since) since = now;
  return since && now - *since > limit;
}

Duration LighthouseSettings::heartbeat() const {
  using std::chrono::milliseconds;
  return std::clamp<Duration>(silence_timeout / 10, milliseconds(10), milliseconds(250));
}

Lighthouse::Lighthouse(LighthouseSettings settings, ViewRecord stored, Time now)
    : settings_(settings),
      term_(stored.term + 1),
      peers_(settings.silence_timeout),
      transfers_(term_, settings.hang_timeout),
      last_tick_(now),
      view_(std::make_shared<const View>(stored.view)),
      committed_(view_->base) {
  for (const Voter& voter : view_->voters) peers_.enter(voter.member, now);
  propose(std::move(stored.view));
}

void Lighthouse::on_report(Report report, Time now) {
  if (phase_ == Phase::claiming || deposed()) return;
  on_term(report.term);
  if (deposed()) return;
  Peer* peer = peers_.enter(report.member, now);
  if (peer == nullptr || peer->dead) {
    direct(report.member, {}, Dismissal{Reason::died, {}});
    return;
  }
  peer->heard = now;
  peer->connected = true;
  if (report.term < term_) {
    if (!peer->report) direct(*peer);
    must_decide_ = true;
    return;
  }
  if (peer->report && report.sequence <= peer->report->sequence) return;

  const bool first = !peer->report;
  const bool news =
      first || needs_decision(*peer->report, report, view_->paused || view_->bootstrapping);
  const bool had_voted = peer->voted_for_round_after(committed_, view_->epoch);
  peer->report = std::move(report);
  if (!had_voted && peer->voted_for_round_after(committed_, view_->epoch)) ++votes_;
  must_decide_ = must_decide_ || news || votes_ >= view_->voters.size();
  for (const TransferFailure& failure : peer->report->failed_transfers)
    transfers_.on_undelivered(failure);
  if (first) mark_predecessors_dead(*peer);
  if (news && !peer->is_voter && dismissal_of_non_voter(*peer)) direct(*peer);
}

// Without a supervisor, this is the only word that a member will not come back.
void Lighthouse::mark_predecessors_dead(const Peer& newcomer) {
  const auto& join_request = newcomer.report.value().join_request;
  if (!join_request || join_request->name.empty()) return;
  for (const Voter& voter : view_->voters) {
    Peer* peer = peers_.find(voter.member);
    if (voter.name == join_request->name && peer != nullptr && !peer->connected) peer->dead = true;
  }
}

void Lighthouse::on_disconnect(const MemberId& member) {
  if (Peer* peer = peers_.find(member)) peer->connected = false;
  for (const Peer& peer : peers_.peers()) {
    if (peer.report && peer.connected) mark_predecessors_dead(peer);
  }
  must_decide_ = true;
}

void Lighthouse::on_death(const MemberId& member, Time now) {
  if (Peer* peer = peers_.enter(member, now)) peer->dead = true;
  must_decide_ = true;
}

void Lighthouse::on_stored(bool swapped, Time now) {
  ROOST_ASSERT(proposed_.has_value());
  View view = std::move(*proposed_);
  proposed_.reset();
  if (!swapped) phase_ = Phase::deposed;
  if (deposed()) return;

  view_ = std::make_shared<const View>(std::move(view));
  peers_.mark_voters(*view_);
  effects_.removals.insert(effects_.removals.end(), view_->removed.begin(), view_->removed.end());
  effects_.ending = view_->ending;
  must_decide_ = true;
  if (phase_ == Phase::claiming) {
    phase_ = view_->voters.empty() ? Phase::leading : Phase::recovering;
    peers_.reset_silence_timers(now);
    return;
  }
  phase_ = Phase::leading;
  trouble_since_.reset();
  holders_missing_since_.reset();
  bootstrap_since_.reset();
  if (!view_->paused || view_->bootstrapping) stalled_since_.reset();
  transfers_.review(learners(now), *view_, now);
  begin_round(view_->base, now);
}

void Lighthouse::on_term(std::uint64_t term) {
  if (term > term_) phase_ = Phase::deposed;
}

void Lighthouse::tick(Time now) {
  // If this process was held up, the members' messages are only waiting to be read.
  const Duration gap = now - std::exchange(last_tick_, now);
  if (gap > settings_.heartbeat() + settings_.silence_timeout / 2) {
    peers_.reset_silence_timers(now);
    transfers_.restart_hold_timeouts(now);
    ready_since_.reset();
    holders_missing_since_.reset();
    stalled_since_.reset();
  }
  must_decide_ = true;
  direct_all();
  report_silent_learners(now);
  if (!proposed_) peers_.forget_unheard_since(now - settings_.stall_timeout, *view_);
}

// They hold nobody up, but their supervisor has no other way to learn that they are frozen.
void Lighthouse::report_silent_learners(Time now) {
  for (Peer& peer : peers_.peers()) {
    if ((peer.report && !peer.report->join_request) || peer.is_voter) continue;
    auto absence = peers_.absence(peer.id, now);
    if (absence && absence->reason == Reason::silent &&
        !std::exchange(peer.silence_reported, true)) {
      effects_.removals.push_back(std::move(*absence));
    }
  }
}

Lighthouse::Effects Lighthouse::take_effects(Time now) {
  if (now - last_tick_ > settings_.silence_timeout / 2) tick(now);
  if (must_decide_ && !proposed_ && !view_->ending && !deposed()) {
    must_decide_ = false;
    decide(now);
  }
  const TransferScheduler::Outcome outcome = transfers_.take_outcome();
  if (outcome.changed) direct_all();
  effects_.removals.insert(effects_.removals.end(), outcome.expelled.begin(),
                           outcome.expelled.end());
  effects_.pauses = outcome.pauses;
  return std::exchange(effects_, {});
}

Lighthouse::Peers Lighthouse::learners(Time now) {
  Peers waiting;
  for (Peer& peer : peers_.peers()) {
    if (peer.report && peer.report->join_request && !peer.is_voter &&
        !peers_.absence(peer.id, now) && !dismissal_of_non_voter(peer)) {
      waiting.push_back(&peer);
    }
  }
  return waiting;
}

// No commit will come to begin a state transfer with, so those who stand still give it.
void Lighthouse::start_transfers_while_idle(const Liveness& liveness, const Peers& learners) {
  std::vector<MemberId> donors;
  for (const Peer* peer : liveness.present) {
    const auto& report = peer->report;
    if (report && report->can_snapshot && report->epoch == view_->epoch &&
        report->state == committed_) {
      donors.push_back(peer->id);
    }
  }
  transfers_.begin(learners, donors, view_->config, committed_);
}

void Lighthouse::propose(View view) {
  effects_.store = ViewRecord{term_, view};
  proposed_ = std::move(view);
}

void Lighthouse::begin_round(const CommitId& state, Time now) {
  if (state != committed_) {
    retries_ = 0;
    blame_.clear();
  }
  // No member knows of this commit yet, so all hear of a state transfer or a hold at the same
  // point.
  if (const Peers waiting = learners(now); state.round > committed_.round && !waiting.empty()) {
    std::vector<MemberId> donors;
    for (const Voter& voter : view_->voters) donors.push_back(voter.member);
    const auto is_preparing = [&](const MemberId& donor) {
      const Peer* peer = peers_.find(donor);
      return peer != nullptr && peer->report && peer->report->preparing;
    };
    if (std::ranges::none_of(donors, is_preparing)) {
      transfers_.begin(waiting, donors, view_->config, state);
    }
    transfers_.on_commit(waiting, state, view_->config, now);
  }
  committed_ = state;
  votes_ = 0;
  ready_since_.reset();
  direct_all();
}

void Lighthouse::end(Reason reason) {
  View last = *view_;
  last.removed.clear();
  last.ending = reason;
  propose(std::move(last));
}

void Lighthouse::direct(const MemberId& member, std::optional<JobStatus> status,
                        std::optional<Dismissal> dismissal) {
  constexpr std::chrono::milliseconds unit(1);
  effects_.directives.emplace_back(
      member,
      Directive{term_, ++directives_sent_, static_cast<std::uint32_t>(settings_.heartbeat() / unit),
                static_cast<std::uint64_t>(settings_.silence_timeout / unit), std::move(status),
                std::move(dismissal)});
}

void Lighthouse::direct(const Peer& peer) {
  if (view_->ending) {
    direct(peer.id, {}, Dismissal{*view_->ending, {}});
  } else if (phase_ == Phase::recovering || !peer.report) {
    direct(peer.id, {}, {});
  } else if (auto dismissal = peer.is_voter ? std::nullopt : dismissal_of_non_voter(peer)) {
    direct(peer.id, {}, std::move(dismissal));
  } else {
    const bool needs_view = peer.is_voter && peer.report->epoch != view_->epoch;
    direct(peer.id,
           JobStatus{view_->epoch, committed_, needs_view ? view_ : nullptr,
                     transfers_.involving(peer.id), view_->bootstrapping, transfers_.holding(),
                     transfers_.is_any_waiting()},
           {});
  }
}

void Lighthouse::direct_all() {
  if (phase_ == Phase::claiming || deposed()) return;
  effects_.directives.reserve(effects_.directives.size() + peers_.peers().size());
  for (const Peer& peer : peers_.peers()) {
    if (!peer.dead && peer.connected) direct(peer);
  }
}

std::optional<Dismissal> Lighthouse::dismissal_of_non_voter(const Peer& peer) const {
  const Report& report = peer.report.value();
  if (report.leaving != Leaving::no) return Dismissal{Reason::left, {}};
  if (peer.expelled) return peer.expelled;
  if (!report.join_request) {
    const auto removal = std::ranges::find(view_->removed, report.member, &Removal::member);
    if (removal == view_->removed.end()) return Dismissal{Reason::evicted, {}};
    return Dismissal{removal->reason, removal->detail};
  }
  if (view_->epoch == 0) return std::nullopt;
  const auto difference = first_difference(*report.join_request, *view_);
  return difference ? std::optional(Dismissal{Reason::mismatch, *difference}) : std::nullopt;
}

}  // namespace roost::quorum
