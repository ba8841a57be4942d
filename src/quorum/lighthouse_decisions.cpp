// What the lighthouse decides: commit, change the view, wait, or end the job.

#include <algorithm>
#include <utility>

#include "quorum/lighthouse.hpp"

namespace roost::quorum {
namespace {

bool may_return(const Removal& removal) {
  return removal.reason != Reason::died && removal.reason != Reason::left &&
         removal.reason != Reason::diverged;
}

void deal_evenly(View& view) {
  for (std::size_t index = 0; index < view.voters.size(); ++index) {
    view.voters[index].first_shares = view.even_shares(index);
  }
}

void deal_leftovers(View& view) {
  std::vector<ShareList> plan;
  plan.reserve(view.voters.size());
  for (Voter& voter : view.voters) plan.push_back(std::move(voter.first_shares));
  plan = fill_gaps(view.config.shares, std::move(plan));
  for (std::size_t index = 0; index < plan.size(); ++index) {
    view.voters[index].first_shares = std::move(plan[index]);
  }
}

}  // namespace

void Lighthouse::decide(Time now) {
  Liveness liveness = check_liveness(now);
  if (waits_out_isolation(liveness, now)) return;
  const bool recovering = phase_ == Phase::recovering;
  const std::optional<CommitId> base = recovering ? recover(liveness) : tally(liveness);
  if (!base) return;

  const Peers waiting = learners(now);
  if (std::ranges::any_of(liveness.present, &Peer::suspends_deadline))
    transfers_.restart_hold_timeouts(now);
  transfers_.review(waiting, *view_, now);
  const bool job_waits = view_->paused || view_->bootstrapping;
  const Peers ready = transfers_.caught_up(waiting, *base, job_waits || liveness.present.empty());
  if (liveness.present.empty() && ready.empty()) {
    decide_without_holder(liveness, *base, now);
    return;
  }
  holders_missing_since_.reset();
  if (view_->bootstrapping) {
    decide_bootstrap(liveness, waiting, ready, now);
    return;
  }

  const bool round_done = *base != committed_;
  const bool retry = !recovering && !round_done && retry_due(liveness, *base, now);
  if (recovering || retry || !liveness.absent.empty() || !ready.empty()) {
    propose(next_view(liveness, ready, *base));
  } else if (round_done) {
    begin_round(*base, now);
  } else if (view_->paused) {
    start_transfers_while_idle(liveness, waiting);
  }
  watch_pause(liveness, *base, now);
}

// Once a member has finished, the others may only be busy with their own last work.
void Lighthouse::watch_pause(const Liveness& liveness, const CommitId& base, Time now) {
  const auto wants_a_round = [&](const Peer* peer) {
    return is_ready(*peer, base) || peer->can_snapshot();
  };
  if (!view_->paused ||
      (view_->finished && std::ranges::none_of(liveness.present, wants_a_round))) {
    stalled_since_.reset();
  } else if (!proposed_ && has_waited(stalled_since_, true, settings_.stall_timeout, now)) {
    end(Reason::too_few_replicas);
  }
}

Lighthouse::Liveness Lighthouse::check_liveness(Time now) {
  Liveness liveness;
  for (const Voter& voter : view_->voters) {
    if (auto absence = peers_.absence(voter.member, now)) {
      liveness.absent.push_back(std::move(*absence));
    } else {
      liveness.present.push_back(peers_.find(voter.member));
    }
  }
  return liveness;
}

// Members that are cut off together time out one by one, and no single lot need be a majority. So
// once one has, those that are halfway there count too.
bool Lighthouse::waits_out_isolation(const Liveness& liveness, Time now) {
  const auto silent = std::ranges::count(liveness.absent, Reason::silent, &Removal::reason);
  const auto fading = std::ranges::count_if(liveness.present, [&](const Peer* peer) {
    return now - peer->heard > settings_.silence_timeout / 2;
  });
  const bool most = silent > 0 && std::cmp_greater(2 * (silent + fading), view_->voters.size());
  const bool waited = has_waited(isolated_since_, most, settings_.isolation_timeout, now);
  return most && !waited && settings_.isolation_timeout > Duration();
}

// Works out how far the stored view got, from the members that are fenced. Null until it can tell.
//
// A predecessor may have committed one round more than they know of, but only with the vote of
// each, and the same weights in each vote. So if all hold the round's result, and saw no other
// weights in it, it is committed here too. Otherwise nobody ever committed it or will.
std::optional<CommitId> Lighthouse::recover(const Liveness& liveness) {
  if (!std::ranges::all_of(liveness.present,
                           [](const Peer* peer) { return peer->report.has_value(); })) {
    return std::nullopt;
  }
  std::vector<const Peer*> witnesses;
  for (const Voter& voter : view_->voters) {
    const Peer* peer = peers_.find(voter.member);
    if (peer == nullptr || !peer->report) continue;
    witnesses.push_back(peer);
    // A bootstrap source may not have heard yet that the history it knows is over.
    const auto& state = peer->report->state;
    if (state && state->round > committed_.round && !view_->bootstrapping) committed_ = *state;
  }
  const bool all_hold = !witnesses.empty() && std::ranges::all_of(witnesses, [&](const Peer* peer) {
    return peer->voted_for_round_after(committed_, view_->epoch) &&
           !peer->report.value().digest_mismatch;
  });
  return all_hold ? committed_.next(view_->epoch) : committed_;
}

// The newest state, counting a round that every voter has voted for. Null if the job must end.
std::optional<CommitId> Lighthouse::tally(Liveness& liveness) {
  std::vector<std::uint64_t> digests;
  for (const Voter& voter : view_->voters) {
    const Peer* peer = peers_.find(voter.member);
    if (peer != nullptr && peer->voted_for_round_after(committed_, view_->epoch)) {
      digests.push_back(peer->report.value().digest);
    }
  }
  votes_ = digests.size();
  if (votes_ == 0 || votes_ < view_->voters.size()) return committed_;
  if (std::cmp_equal(std::ranges::count(digests, digests.front()), votes_)) {
    return committed_.next(view_->epoch);
  }
  if (remove_minority(liveness)) return committed_;
  end(Reason::no_majority);
  return std::nullopt;
}

bool Lighthouse::is_finished(const Liveness& liveness, const CommitId& base) {
  return (view_->finished && base == view_->base) ||
         std::ranges::any_of(liveness.absent, [&](const Removal& removal) {
           const Peer* peer = peers_.find(removal.member);
           return removal.reason == Reason::left &&
                  peer->report.value().leaving == Leaving::finished && peer->holds(base);
         });
}

// All who came for the start are admitted together, so that each has its part of the first round.
void Lighthouse::decide_bootstrap(const Liveness& liveness, const Peers& learners,
                                  const Peers& ready, Time now) {
  if (phase_ == Phase::recovering) {
    View view = next_view(liveness, {}, committed_);
    view.bootstrapping = true;
    propose(std::move(view));
    return;
  }
  const bool overdue = has_waited(bootstrap_since_, true, settings_.hang_timeout, now);
  const auto has_state = [&](const Peer* peer) { return peer->holds(committed_); };
  if (liveness.present.empty() ||
      (has_state(liveness.present.front()) && (ready.size() == learners.size() || overdue))) {
    propose(next_view(liveness, ready, committed_));
  } else {
    start_transfers_while_idle(liveness, learners);
  }
}

void Lighthouse::decide_without_holder(const Liveness& liveness, const CommitId& base, Time now) {
  if (liveness.absent.empty()) {
    if (view_->finished) {
      end(Reason::job_over);
    } else {
      bootstrap(now);
    }
    return;
  }
  // The last holders keep their voters for as long as they might come back and be needed.
  if (!view_->bootstrapping && !is_finished(liveness, base) &&
      std::ranges::any_of(liveness.absent, may_return) &&
      !has_waited(holders_missing_since_, true, settings_.holder_timeout, now)) {
    return;
  }
  View view = next_view(liveness, {}, base);
  view.lost = view.lost || base.round > 0 || (phase_ == Phase::recovering && !view_->bootstrapping);
  propose(std::move(view));
}

// Begins the job from one member's own state, or begins it again from that one's checkpoint.
void Lighthouse::bootstrap(Time now) {
  Peers candidates = learners(now);
  const std::size_t present = candidates.size();
  std::erase_if(candidates, [](const Peer* peer) {
    return !peer->report.value().learner_status.can_bootstrap;
  });
  // After a loss some may be gone for good, and any that is late can still join.
  const Duration patience = view_->lost
                                ? std::min(settings_.start_timeout, settings_.silence_timeout)
                                : settings_.start_timeout;
  const bool waited = has_waited(bootstrap_since_, !candidates.empty(), patience, now);
  if (candidates.empty()) {
    if (has_waited(stalled_since_, present > 0, settings_.stall_timeout, now)) {
      end(Reason::state_lost);
    }
    return;
  }
  if (present < settings_.start_replicas && !waited) return;

  Peer* source = std::ranges::max(candidates, {}, [](const Peer* peer) {
    return peer->report.value().join_request.value().progress;
  });
  View view = next_view({}, {source}, CommitId::genesis(view_->epoch + 1));
  view.config = source->report.value().join_request.value().config;
  view.bootstrapping = true;
  propose(std::move(view));
}

View Lighthouse::next_view(const Liveness& liveness, const Peers& joiners, const CommitId& base) {
  View view{.epoch = view_->epoch + 1,
            .base = base,
            .config = view_->config,
            .full_size = settings_.start_replicas,
            .lost = view_->lost,
            .finished = is_finished(liveness, base),
            .removed = liveness.absent};
  for (const Peer* peer : liveness.present) {
    const std::size_t index = view_->index_of(peer->id).value();
    Voter& voter = view.voters.emplace_back(view_->voters[index]);
    voter.first_shares = view_->shares_of(index, committed_.round + 1);
  }
  for (const Peer* peer : joiners) {
    const JoinRequest& join_request = peer->report.value().join_request.value();
    view.voters.push_back(
        {peer->id, join_request.name, join_request.ranks, view.epoch, base.round, {}});
  }
  std::ranges::sort(view.voters, {}, &Voter::member);
  view.paused = view.voters.size() < settings_.min_replicas;
  // No member has begun the round after a commit that is announced only with this view.
  if (base != committed_ || view_->bootstrapping) {
    deal_evenly(view);
  } else if (!view.config.elastic) {
    deal_leftovers(view);
  }
  return view;
}

}  // namespace roost::quorum
