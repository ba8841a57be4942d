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
  for (std::size_t index = 0; index < view.seats.size(); ++index) {
    view.seats[index].first_shares = view.even_shares(index);
  }
}

void deal_leftovers(View& view) {
  std::vector<ShareList> plan;
  plan.reserve(view.seats.size());
  for (Seat& seat : view.seats) plan.push_back(std::move(seat.first_shares));
  plan = fill_gaps(view.charter.shares, std::move(plan));
  for (std::size_t index = 0; index < plan.size(); ++index) {
    view.seats[index].first_shares = std::move(plan[index]);
  }
}

}  // namespace

void Lighthouse::decide(Time now) {
  Roll roll = call_roll(now);
  if (may_be_isolated(roll, now)) return;
  const bool recovering = phase_ == Phase::recovering;
  const std::optional<Mark> base = recovering ? recover(roll) : tally(roll);
  if (!base) return;

  const Peers waiting = learners(now);
  if (std::ranges::any_of(roll.present, &Peer::is_patient)) lessons_.restart_hold_timeouts(now);
  lessons_.review(waiting, *view_, now);
  const bool job_waits = view_->paused || view_->founding;
  const Peers ready = lessons_.caught_up(waiting, *base, job_waits || roll.present.empty());
  if (roll.present.empty() && ready.empty()) {
    decide_without_holder(roll, *base, now);
    return;
  }
  holders_missing_since_.reset();
  if (view_->founding) {
    decide_founding(roll, waiting, ready, now);
    return;
  }

  const bool round_done = *base != committed_;
  const bool retry = !recovering && !round_done && retry_due(roll, *base, now);
  if (recovering || retry || !roll.absent.empty() || !ready.empty()) {
    propose(next_view(roll, ready, *base));
  } else if (round_done) {
    begin_round(*base, now);
  } else if (view_->paused) {
    teach_while_waiting(roll, waiting);
  }
  watch_pause(roll, *base, now);
}

// Once a member has finished, the others may only be busy with their own last work.
void Lighthouse::watch_pause(const Roll& roll, const Mark& base, Time now) {
  const auto wants_a_round = [&](const Peer* peer) {
    return is_ready(*peer, base) || peer->can_offer();
  };
  if (!view_->paused || (view_->finished && std::ranges::none_of(roll.present, wants_a_round))) {
    stalled_since_.reset();
  } else if (!proposed_ && has_waited(stalled_since_, true, settings_.stall_timeout, now)) {
    end(Reason::too_few_replicas);
  }
}

Lighthouse::Roll Lighthouse::call_roll(Time now) {
  Roll roll;
  for (const Seat& seat : view_->seats) {
    if (auto absence = roster_.absence(seat.member, now)) {
      roll.absent.push_back(std::move(*absence));
    } else {
      roll.present.push_back(roster_.find(seat.member));
    }
  }
  return roll;
}

// Members that are cut off together time out one by one, and no single lot need be a majority. So
// once one has, those that are halfway there count too.
bool Lighthouse::may_be_isolated(const Roll& roll, Time now) {
  const auto silent = std::ranges::count(roll.absent, Reason::silent, &Removal::reason);
  const auto fading = std::ranges::count_if(roll.present, [&](const Peer* peer) {
    return now - peer->heard > settings_.silence_timeout / 2;
  });
  const bool most = silent > 0 && std::cmp_greater(2 * (silent + fading), view_->seats.size());
  const bool waited = has_waited(isolated_since_, most, settings_.isolation_timeout, now);
  return most && !waited && settings_.isolation_timeout > Duration();
}

// Works out how far the stored view got, from the members that are fenced. Null until it can tell.
//
// A predecessor may have committed one round more than they know of, but only with the vote of
// each, and the same weights in each vote. So if all hold the round's result, and saw no other
// weights in it, it is committed here too. Otherwise nobody ever committed it or will.
std::optional<Mark> Lighthouse::recover(const Roll& roll) {
  if (!std::ranges::all_of(roll.present,
                           [](const Peer* peer) { return peer->report.has_value(); })) {
    return std::nullopt;
  }
  std::vector<const Peer*> witnesses;
  for (const Seat& seat : view_->seats) {
    const Peer* peer = roster_.find(seat.member);
    if (peer == nullptr || !peer->report) continue;
    witnesses.push_back(peer);
    // A founder may not have heard yet that the history it knows is over.
    const auto& state = peer->report->state;
    if (state && state->round > committed_.round && !view_->founding) committed_ = *state;
  }
  const bool all_hold = !witnesses.empty() && std::ranges::all_of(witnesses, [&](const Peer* peer) {
    return peer->voted_for_round_after(committed_, view_->epoch) && !peer->report.value().contested;
  });
  return all_hold ? committed_.next(view_->epoch) : committed_;
}

// The newest state, counting a round that every seat has voted for. Null if the job must end.
std::optional<Mark> Lighthouse::tally(Roll& roll) {
  std::vector<std::uint64_t> digests;
  for (const Seat& seat : view_->seats) {
    const Peer* peer = roster_.find(seat.member);
    if (peer != nullptr && peer->voted_for_round_after(committed_, view_->epoch)) {
      digests.push_back(peer->report.value().digest);
    }
  }
  votes_ = digests.size();
  if (votes_ == 0 || votes_ < view_->seats.size()) return committed_;
  if (std::cmp_equal(std::ranges::count(digests, digests.front()), votes_)) {
    return committed_.next(view_->epoch);
  }
  if (remove_minority(roll)) return committed_;
  end(Reason::no_majority);
  return std::nullopt;
}

bool Lighthouse::is_finished(const Roll& roll, const Mark& base) {
  return (view_->finished && base == view_->base) ||
         std::ranges::any_of(roll.absent, [&](const Removal& removal) {
           const Peer* peer = roster_.find(removal.member);
           return removal.reason == Reason::left &&
                  peer->report.value().leaving == Leaving::finished && peer->holds(base);
         });
}

// All who came for the start are seated together, so that each has its part of the first round.
void Lighthouse::decide_founding(const Roll& roll, const Peers& learners, const Peers& ready,
                                 Time now) {
  if (phase_ == Phase::recovering) {
    View view = next_view(roll, {}, committed_);
    view.founding = true;
    propose(std::move(view));
    return;
  }
  const bool overdue = has_waited(founding_since_, true, settings_.hang_timeout, now);
  const auto has_state = [&](const Peer* peer) { return peer->holds(committed_); };
  if (roll.present.empty() ||
      (has_state(roll.present.front()) && (ready.size() == learners.size() || overdue))) {
    propose(next_view(roll, ready, committed_));
  } else {
    teach_while_waiting(roll, learners);
  }
}

void Lighthouse::decide_without_holder(const Roll& roll, const Mark& base, Time now) {
  if (roll.absent.empty()) {
    if (view_->finished) {
      end(Reason::job_over);
    } else {
      found(now);
    }
    return;
  }
  // The last holders keep their seats for as long as they might come back and be needed.
  if (!view_->founding && !is_finished(roll, base) &&
      std::ranges::any_of(roll.absent, may_return) &&
      !has_waited(holders_missing_since_, true, settings_.holder_timeout, now)) {
    return;
  }
  View view = next_view(roll, {}, base);
  view.lost = view.lost || base.round > 0 || (phase_ == Phase::recovering && !view_->founding);
  propose(std::move(view));
}

// Begins the job from one member's own state, or begins it again from that one's checkpoint.
void Lighthouse::found(Time now) {
  Peers candidates = learners(now);
  const std::size_t present = candidates.size();
  std::erase_if(candidates,
                [](const Peer* peer) { return !peer->report.value().learning.can_found; });
  // After a loss some may be gone for good, and any that is late can still join.
  const Duration patience = view_->lost
                                ? std::min(settings_.start_timeout, settings_.silence_timeout)
                                : settings_.start_timeout;
  const bool waited = has_waited(founding_since_, !candidates.empty(), patience, now);
  if (candidates.empty()) {
    if (has_waited(stalled_since_, present > 0, settings_.stall_timeout, now)) {
      end(Reason::state_lost);
    }
    return;
  }
  if (present < settings_.start_replicas && !waited) return;

  Peer* founder = std::ranges::max(candidates, {}, [](const Peer* peer) {
    return peer->report.value().profile.value().progress;
  });
  View view = next_view({}, {founder}, Mark::genesis(view_->epoch + 1));
  view.charter = founder->report.value().profile.value().charter;
  view.founding = true;
  propose(std::move(view));
}

View Lighthouse::next_view(const Roll& roll, const Peers& joiners, const Mark& base) {
  View view{.epoch = view_->epoch + 1,
            .base = base,
            .charter = view_->charter,
            .full_size = settings_.start_replicas,
            .lost = view_->lost,
            .finished = is_finished(roll, base),
            .removed = roll.absent};
  for (const Peer* peer : roll.present) {
    const std::size_t index = view_->index_of(peer->id).value();
    Seat& seat = view.seats.emplace_back(view_->seats[index]);
    seat.first_shares = view_->shares_of(index, committed_.round + 1);
  }
  for (const Peer* peer : joiners) {
    const Profile& profile = peer->report.value().profile.value();
    view.seats.push_back({peer->id, profile.name, profile.ranks, view.epoch, base.round, {}});
  }
  std::ranges::sort(view.seats, {}, &Seat::member);
  view.paused = view.seats.size() < settings_.min_replicas;
  // No member has begun the round after a commit that is announced only with this view.
  if (base != committed_ || view_->founding) {
    deal_evenly(view);
  } else if (!view.charter.elastic) {
    deal_leftovers(view);
  }
  return view;
}

}  // namespace roost::quorum
