#include "quorum/lighthouse.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace roost::quorum {
namespace {

constexpr std::size_t kept_updates = 16;

// Returns false for the reports of a healthy round, which need no decision before the last vote.
bool needs_decision(const Report& before, const Report& after, const View& view) {
  return before.epoch != after.epoch || before.unreachable != after.unreachable ||
         before.leaving != after.leaving || before.silent_rank != after.silent_rank ||
         before.failed_transfers != after.failed_transfers ||
         (view.is_idle() && before.can_snapshot != after.can_snapshot) ||
         (after.join_request &&
          (before.state != after.state || before.learner_status != after.learner_status));
}

}  // namespace

Lighthouse::Lighthouse(LighthouseSettings settings, ViewRecord stored, Time now)
    : settings_(settings),
      term_(stored.term + 1),
      view_(std::make_shared<const View>(stored.view)),
      peers_(settings.silence_timeout),
      commits_(view_->base),
      hangs_(settings),
      transfers_(term_, settings.hang_timeout),
      bootstrapper_(settings),
      stalls_(settings),
      last_tick_(now) {
  for (const Voter& voter : view_->voters) peers_.enter(voter.member, now);
  store(std::move(stored.view));
}

void Lighthouse::on_report(Report report, Time now) {
  if (phase_ == Phase::claiming) return;
  on_term(report.term);
  if (deposed()) return;
  Peer* peer = peers_.enter(report.member, now);
  if (peer == nullptr || peer->dead) {
    send(report.member, {}, Dismissal{Reason::died, {}});
    return;
  }
  peer->heard = now;
  peer->connected = true;
  // A member that is not fenced yet may still vote elsewhere, so its report only shows life.
  if (report.term < term_) {
    if (!peer->report) send_directive(*peer);
    must_decide_ = true;
    return;
  }
  if (peer->report && report.sequence <= peer->report->sequence) return;

  const bool is_first = !peer->report;
  const bool is_news = is_first || needs_decision(*peer->report, report, *view_);
  const bool had_voted = commits_.has_voted(*peer, *view_);
  peer->report = std::move(report);
  if (!had_voted && commits_.has_voted(*peer, *view_)) commits_.count_vote();
  must_decide_ = must_decide_ || is_news || commits_.may_be_complete(*view_);
  for (const TransferFailure& failure : peer->report->failed_transfers) {
    transfers_.on_undelivered(failure);
  }
  if (is_first) peers_.mark_predecessors_dead(*peer, *view_);
  if (is_news && !peer->is_voter && peer->refusal(*view_)) send_directive(*peer);
}

void Lighthouse::on_disconnect(const MemberId& member) {
  peers_.on_disconnect(member, *view_);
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
  peers_.on_view(*view_);
  report_removals(view_->removed);
  effects_.ending = view_->ending;
  must_decide_ = true;
  if (phase_ == Phase::claiming) {
    phase_ = view_->voters.empty() ? Phase::leading : Phase::recovering;
    peers_.reset_silence_timers(now);
    return;
  }
  phase_ = Phase::leading;
  hangs_.on_view();
  bootstrapper_.on_view();
  stalls_.on_view(*view_);
  transfers_.review(peers_.learners(*view_, now), *view_, now);
  commit(view_->base, now);
}

void Lighthouse::on_term(std::uint64_t term) {
  if (term > term_) phase_ = Phase::deposed;
}

void Lighthouse::tick(Time now) {
  // If this process was held up, the members were not silent. Their messages are waiting to be
  // read.
  const Duration gap = now - std::exchange(last_tick_, now);
  if (gap > settings_.heartbeat() + settings_.silence_timeout / 2) {
    peers_.reset_silence_timers(now);
    transfers_.restart_hold_timeouts(now);
    hangs_.restart_deadline();
    stalls_.restart_timers();
  }
  must_decide_ = true;
  send_directives();
  report_removals(peers_.take_silent_learners(now));
  if (!proposed_) peers_.forget_unheard_since(now - settings_.stall_timeout, *view_);
}

Lighthouse::Effects Lighthouse::take_effects(Time now) {
  if (now - last_tick_ > settings_.silence_timeout / 2) tick(now);
  if (must_decide_ && !proposed_ && !view_->ending && !deposed()) {
    must_decide_ = false;
    decide(now);
  }
  const TransferScheduler::Outcome outcome = transfers_.take_outcome();
  if (outcome.changed) send_directives();
  report_removals(outcome.expelled);
  effects_.pauses = outcome.pauses;
  return std::exchange(effects_, {});
}

// Works out who can go on, and from which state. The functions below it then act on that.
void Lighthouse::decide(Time now) {
  Liveness voters = peers_.check_voters(*view_, now);
  if (stalls_.waits_out_isolation(*view_, voters, now)) return;
  const std::optional<CommitId> base = decide_base(voters);
  if (!base) return;

  const Peers learners = peers_.learners(*view_, now);
  if (std::ranges::any_of(voters.present, &Peer::suspends_deadline)) {
    transfers_.restart_hold_timeouts(now);
  }
  transfers_.review(learners, *view_, now);
  Peers ready = transfers_.caught_up(learners, *base, view_->is_idle() || voters.present.empty());
  ViewChange change{std::move(voters), std::move(ready), *base};
  if (change.voters.present.empty() && change.admitted.empty()) {
    decide_without_holder(change, now);
    return;
  }
  stalls_.on_holder_present();
  if (view_->bootstrapping) {
    decide_during_bootstrap(std::move(change), learners, now);
  } else {
    decide_round(std::move(change), learners, now);
  }
}

// Returns the newest state, counting a round that can be committed. Returns null if that is not
// known yet, or if the job has to end.
std::optional<CommitId> Lighthouse::decide_base(Liveness& voters) {
  if (phase_ == Phase::recovering) return commits_.recover(*view_, peers_, voters);
  const std::optional<CommitId> base = commits_.tally(*view_, peers_, voters);
  if (!base) end_job(Reason::no_majority);
  return base;
}

void Lighthouse::decide_round(ViewChange change, const Peers& learners, Time now) {
  const bool is_recovering = phase_ == Phase::recovering;
  const bool can_commit = change.base != commits_.committed();
  const bool retries =
      !is_recovering && !can_commit &&
      hangs_.needs_retry(*view_, change.base, transfers_.holding(), change.voters, now);
  if (is_recovering || retries || !change.voters.absent.empty() || !change.admitted.empty()) {
    propose(view_after(change));
  } else if (can_commit) {
    commit(change.base, now);
  } else if (view_->paused) {
    transfers_.start_while_idle(learners, change.voters.present, *view_, change.base);
  }

  const bool is_stalled =
      StallPolicy::is_short_of_replicas(*view_, change.voters.present, change.base);
  if (is_stalled && proposed_) return;  // The new view may end the pause.
  if (stalls_.has_stalled_too_long(is_stalled, now)) end_job(Reason::too_few_replicas);
}

void Lighthouse::decide_during_bootstrap(ViewChange change, const Peers& learners, Time now) {
  const Peers& source = change.voters.present;
  change.base = commits_.committed();
  if (phase_ == Phase::recovering) {
    ViewUpdate update = view_after({change.voters, {}, change.base});
    update.view.bootstrapping = true;
    propose(std::move(update));
  } else if (bootstrapper_.is_complete(*view_, source, change.admitted.size() == learners.size(),
                                       now)) {
    propose(view_after(change));
  } else {
    transfers_.start_while_idle(learners, source, *view_, change.base);
  }
}

// No live member holds the state: the job has not begun, has finished, or has lost its voters.
void Lighthouse::decide_without_holder(const ViewChange& change, Time now) {
  if (view_->voters.empty()) {
    view_->finished ? end_job(Reason::job_over) : bootstrap(now);
    return;
  }
  if (!view_->bootstrapping && !is_finished(*view_, change, peers_) &&
      stalls_.waits_for_holders(change.voters.absent, now)) {
    return;
  }
  // A successor that reached no voter cannot rule out that its predecessor committed something.
  const bool may_have_committed = phase_ == Phase::recovering && !view_->bootstrapping;
  ViewUpdate update = view_after(change);
  update.view.lost = update.view.lost || change.base.round > 0 || may_have_committed;
  propose(std::move(update));
}

void Lighthouse::bootstrap(Time now) {
  const Peers learners = peers_.learners(*view_, now);
  if (Peer* source = bootstrapper_.choose_source(*view_, learners, now)) {
    ViewUpdate update = view_after({{}, {source}, CommitId::genesis(view_->epoch + 1)});
    update.view.config = source->report.value().join_request.value().config;
    update.view.bootstrapping = true;
    propose(std::move(update));
  } else if (std::ranges::none_of(learners, Bootstrapper::can_be_source) &&
             stalls_.has_stalled_too_long(!learners.empty(), now)) {
    end_job(Reason::state_lost);
  }
}

// Announces `state` as committed, which opens the round after it. A new view announces its base in
// the same way, and that base may already be the committed state.
void Lighthouse::commit(const CommitId& state, Time now) {
  if (state != commits_.committed()) hangs_.on_commit();
  // No member knows of this commit yet, so all donors hear of a transfer or a hold at the same
  // point.
  if (state.round > commits_.committed().round) {
    transfers_.on_commit(peers_.learners(*view_, now), peers_, *view_, state, now);
  }
  commits_.advance_to(state);
  hangs_.restart_deadline();
  send_directives();
}

ViewUpdate Lighthouse::view_after(const ViewChange& change) const {
  return next_view(*view_, commits_.committed(), change, peers_, settings_);
}

void Lighthouse::propose(ViewUpdate update) {
  store(apply(*view_, update));
  updates_.push_back(std::make_shared<const ViewUpdate>(std::move(update)));
  if (updates_.size() > kept_updates) updates_.pop_front();
}

void Lighthouse::store(View view) {
  effects_.store = ViewRecord{term_, view};
  proposed_ = std::move(view);
}

void Lighthouse::end_job(Reason reason) {
  View last = *view_;
  last.removed.clear();
  last.ending = reason;
  store(std::move(last));
}

void Lighthouse::send(const MemberId& member, std::optional<JobStatus> status,
                      std::optional<Dismissal> dismissal) {
  constexpr std::chrono::milliseconds unit(1);
  effects_.directives.emplace_back(
      member,
      Directive{term_, ++directives_sent_, static_cast<std::uint32_t>(settings_.heartbeat() / unit),
                static_cast<std::uint64_t>(settings_.silence_timeout / unit), std::move(status),
                std::move(dismissal)});
}

void Lighthouse::send_directive(const Peer& peer) {
  if (view_->ending) {
    send(peer.id, {}, Dismissal{*view_->ending, {}});
  } else if (phase_ == Phase::recovering || !peer.report) {
    send(peer.id, {}, {});
  } else if (auto refusal = peer.is_voter ? std::nullopt : peer.refusal(*view_)) {
    send(peer.id, {}, std::move(refusal));
  } else {
    JobStatus status{.epoch = view_->epoch,
                     .committed = commits_.committed(),
                     .transfers = transfers_.involving(peer.id),
                     .bootstrapping = view_->bootstrapping,
                     .hold = transfers_.holding(),
                     .learner_waits = transfers_.is_any_waiting() && is_donor(*view_, peer.id)};
    if (peer.is_voter) add_view(status, peer.report->epoch);
    send(peer.id, std::move(status), {});
  }
}

void Lighthouse::add_view(JobStatus& status, std::uint64_t known_epoch) const {
  if (known_epoch == view_->epoch) return;
  if (known_epoch == 0 || updates_.empty() || updates_.front()->view.epoch > known_epoch + 1) {
    status.view = view_;
    return;
  }
  for (const auto& update : updates_) {
    const std::uint64_t epoch = update->view.epoch;
    if (epoch > known_epoch && epoch <= view_->epoch) status.updates.push_back(update);
  }
}

void Lighthouse::send_directives() {
  if (phase_ == Phase::claiming || deposed()) return;
  effects_.directives.reserve(effects_.directives.size() + peers_.all().size());
  for (const Peer& peer : peers_.all()) {
    if (!peer.dead && peer.connected) send_directive(peer);
  }
}

void Lighthouse::report_removals(const std::vector<Removal>& removals) {
  effects_.removals.insert(effects_.removals.end(), removals.begin(), removals.end());
}

}  // namespace roost::quorum
