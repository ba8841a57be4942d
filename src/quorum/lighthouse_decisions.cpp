// What the lighthouse decides: commit, change the view, wait, or end the job.

#include <algorithm>
#include <utility>

#include "quorum/lighthouse.hpp"

namespace roost::quorum {
namespace {

// A step that fails this often among members who all look alive costs one of them its seat.
constexpr std::uint32_t max_retries = 2;

bool may_return(const Removal& removal) {
  return removal.reason != Reason::died && removal.reason != Reason::left;
}

bool has_waited(std::optional<Time>& since, bool condition, Duration limit, Time now) {
  if (!condition) since.reset();
  if (condition && !since) since = now;
  return since && now - *since > limit;
}

void deal_evenly(View& view) {
  for (std::size_t index = 0; index < view.seats.size(); ++index) {
    view.seats[index].first_shares = even_part(view.shares, view.seats.size(), index);
  }
}

void deal_leftovers(View& view) {
  std::vector<ShareList> plan;
  plan.reserve(view.seats.size());
  for (Seat& seat : view.seats) plan.push_back(std::move(seat.first_shares));
  plan = fill_gaps(view.shares, std::move(plan));
  for (std::size_t index = 0; index < plan.size(); ++index) {
    view.seats[index].first_shares = std::move(plan[index]);
  }
}

}  // namespace

void Lighthouse::Roll::remove(const Peer* peer, Reason reason, std::string detail) {
  absent.push_back({peer->id, reason, std::move(detail)});
  std::erase(present, peer);
}

void Lighthouse::decide(Time now) {
  Roll roll = call_roll(now);
  const bool recovering = phase_ == Phase::recovering;
  const std::optional<Mark> base = recovering ? recover(roll, now) : tally();
  if (!base) return;
  if (std::ranges::none_of(roll.present, [&](const Peer* peer) { return holds(*peer, *base); })) {
    decide_without_holder(roll, *base, now);
    return;
  }

  const bool step_done = *base != committed_;
  const bool retry = !recovering && !step_done && retry_due(roll, *base, now);
  const std::vector<Peer*> newcomers = joiners(now);
  // Joiners wait for the step's end, when they can be dealt a fair part of the next.
  if (recovering || retry || !roll.absent.empty() ||
      (!newcomers.empty() && (step_done || view_->paused))) {
    propose(next_view(roll, newcomers, *base));
  } else if (step_done) {
    begin_step(*base);
  } else {
    match_donors(roll);
  }

  // Once a member has finished, the others may only be busy with their own last work.
  const auto wants_a_step = [&](const Peer* peer) { return is_ready(*peer, *base); };
  if (view_->paused && !proposed_ &&
      (!view_->finished || std::ranges::any_of(roll.present, wants_a_step))) {
    stall(Reason::too_few_replicas, now);
  } else {
    stalled_since_.reset();
  }
}

Lighthouse::Roll Lighthouse::call_roll(Time now) {
  Roll roll;
  for (const Seat& seat : view_->seats) {
    if (const auto reason = roster_.absence(seat.member, now)) {
      roll.absent.push_back({seat.member, *reason});
    } else {
      roll.present.push_back(roster_.find(seat.member));
    }
  }
  return roll;
}

// Works out how far the stored view got, from the members that are fenced. Null until it can tell.
//
// A predecessor may have committed one step more than they know of, but only with the vote of each.
// So if all hold the step's result it is committed here too, and if one does not, nobody ever
// committed it or will.
std::optional<Mark> Lighthouse::recover(const Roll& roll, Time now) {
  if (!std::ranges::all_of(roll.present,
                           [](const Peer* peer) { return peer->report.has_value(); })) {
    return std::nullopt;
  }
  std::vector<const Peer*> witnesses;
  for (const Seat& seat : view_->seats) {
    const Peer* peer = roster_.find(seat.member);
    if (peer == nullptr || !peer->report) continue;
    witnesses.push_back(peer);
    const auto& state = peer->report->state;
    if (state && state->step > committed_.step) committed_ = *state;
  }
  if (witnesses.empty()) {
    if (std::ranges::any_of(roll.absent, may_return)) {
      stall(Reason::state_lost, now);
    } else {
      end(Reason::state_lost);
    }
    return std::nullopt;
  }
  const bool all_hold = std::ranges::all_of(witnesses, [&](const Peer* peer) {
    return peer->voted_for_step_after(committed_, view_->epoch);
  });
  return all_hold ? committed_.next(view_->epoch) : committed_;
}

// The newest state, counting a step that every seat has voted for.
Mark Lighthouse::tally() {
  votes_ = static_cast<std::size_t>(std::ranges::count_if(view_->seats, [&](const Seat& seat) {
    const Peer* peer = roster_.find(seat.member);
    return peer != nullptr && peer->voted_for_step_after(committed_, view_->epoch);
  }));
  return votes_ > 0 && votes_ == view_->seats.size() ? committed_.next(view_->epoch) : committed_;
}

bool Lighthouse::holds(const Peer& peer, const Mark& state) const {
  return peer.holds(state) || (state.step == 0 && view_->founder == peer.id.replica);
}

bool Lighthouse::is_ready(const Peer& peer, const Mark& base) const {
  return peer.report && peer.report->epoch == view_->epoch && peer.report->ready &&
         peer.report->state == base;
}

// Whether the step is stuck although its members look alive. Removes those who are to blame.
bool Lighthouse::retry_due(Roll& roll, const Mark& base, Time now) {
  const auto ready = [&](const Peer* peer) { return is_ready(*peer, base); };
  const auto complains = [&](const Peer* peer) {
    return peer->report && peer->report->epoch == view_->epoch &&
           !peer->report->unreachable.empty();
  };
  const bool overdue =
      has_waited(ready_since_, !view_->paused && std::ranges::any_of(roll.present, ready),
                 settings_.hang_timeout, now);
  // A link mostly breaks because a member died, and then word of that comes within the wait.
  const bool troubled = has_waited(trouble_since_, std::ranges::any_of(roll.present, complains),
                                   settings_.heartbeat(), now);
  if (!roll.absent.empty() || (!overdue && !troubled)) return false;

  if (overdue) {
    for (const Peer* peer : std::vector(roll.present)) {
      if (!ready(peer)) roll.remove(peer, Reason::hung);
    }
  }
  if (!roll.absent.empty()) return true;
  assign_blame(roll);
  if (++retries_ > max_retries) remove_most_blamed(roll, base);
  return true;
}

// Either end of a broken link may be at fault, so the one that is on the most of them is.
void Lighthouse::assign_blame(const Roll& roll) {
  for (const Peer* peer : roll.present) {
    if (!peer->report || peer->report->epoch != view_->epoch) continue;
    if (!peer->report->holds_result) blame_[peer->id] += 1;
    for (const MemberId& other : peer->report->unreachable) {
      blame_[peer->id] += 2;
      blame_[other] += 2;
    }
  }
}

void Lighthouse::remove_most_blamed(Roll& roll, const Mark& base) {
  const auto holders =
      std::ranges::count_if(roll.present, [&](const Peer* peer) { return holds(*peer, base); });
  const auto guilt = [&](const Peer* peer) {
    return std::pair(blame_[peer->id], !holds(*peer, base));
  };
  const Peer* worst = nullptr;
  std::string link_error;
  for (const Peer* peer : roll.present) {
    if (link_error.empty() && peer->report) link_error = peer->report->link_error;
    if (holders == 1 && holds(*peer, base)) continue;
    if (worst == nullptr || guilt(peer) >= guilt(worst)) worst = peer;
  }
  if (worst != nullptr) roll.remove(worst, Reason::cut_off, std::move(link_error));
  retries_ = 0;
  blame_.clear();
}

bool Lighthouse::is_finished(const Roll& roll, const Mark& base) {
  return (view_->finished && base == view_->base) ||
         std::ranges::any_of(roll.absent, [&](const Removal& removal) {
           return removal.reason == Reason::left && roster_.find(removal.member)->holds(base);
         });
}

void Lighthouse::decide_without_holder(const Roll& roll, const Mark& base, Time now) {
  const bool recovering = phase_ == Phase::recovering;
  // The last holders keep their seats for as long as they might come back and be needed.
  if (base.step > 0 && !is_finished(roll, base) && std::ranges::any_of(roll.absent, may_return)) {
    stall(Reason::state_lost, now);
    return;
  }
  // A joiner may have healed from the last holder just in time. In a view without that donor no
  // other can, so once they all report that view, it is certain that nobody has the state.
  if (recovering || !roll.absent.empty()) {
    propose(next_view(roll, {}, base));
    return;
  }
  if (!std::ranges::all_of(roll.present, [&](const Peer* peer) {
        return peer->report && peer->report->epoch == view_->epoch;
      })) {
    return;
  }
  if (view_->finished) {
    end(Reason::job_over);
  } else if (base.step > 0) {
    end(Reason::state_lost);
  } else {
    found(roll, now);
  }
}

// Begins the job, or begins it again if nothing was ever committed, from one member's own state.
void Lighthouse::found(const Roll& roll, Time now) {
  std::vector<Peer*> newcomers = joiners(now);
  const bool waited =
      has_waited(first_joiner_since_, !newcomers.empty(), settings_.start_timeout, now);
  if (roll.present.empty() && newcomers.empty()) return;

  View terms = *view_;
  if (view_->epoch == 0) {
    if (newcomers.size() < settings_.start_replicas && !waited) return;
    const Profile& first = newcomers.front()->report.value().profile.value();
    terms.shares = first.shares;
    terms.settings = first.settings;
    std::erase_if(newcomers, [&](const Peer* peer) {
      return first_difference(peer->report.value().profile.value(), terms).has_value();
    });
  }
  View view = next_view(roll, newcomers, Mark::genesis(view_->epoch + 1));
  view.shares = terms.shares;
  view.settings = std::move(terms.settings);
  view.founder = view.seats.front().member.replica;
  deal_evenly(view);
  propose(std::move(view));
}

void Lighthouse::match_donors(const Roll& roll) {
  std::vector<Donor> donors;
  for (const Peer* peer : roll.present) {
    if (peer->report && peer->report->state == committed_ && peer->report->snapshot) {
      donors.push_back({peer->id, *peer->report->snapshot});
    }
  }
  if (donors.empty()) return;
  for (Peer* peer : roll.present) {
    if (peer->donor || holds(*peer, committed_)) continue;
    // The epoch is in the choice so that a retry turns to another donor.
    peer->donor = donors[(peer->id.replica + view_->epoch) % donors.size()];
    direct(*peer);
  }
}

std::vector<Peer*> Lighthouse::joiners(Time now) {
  std::vector<Peer*> waiting;
  for (auto& [replica, peer] : roster_.peers()) {
    if (peer.report && peer.report->profile && !view_->index_of(peer.id) &&
        !roster_.absence(peer.id, now) && !dismissal_of_unseated(*peer.report)) {
      waiting.push_back(&peer);
    }
  }
  return waiting;
}

View Lighthouse::next_view(const Roll& roll, const std::vector<Peer*>& joiners, const Mark& base) {
  View view{.epoch = view_->epoch + 1,
            .base = base,
            .shares = view_->shares,
            .settings = view_->settings,
            .needs_snapshot = !joiners.empty(),
            .finished = is_finished(roll, base),
            .removed = roll.absent};
  for (const Peer* peer : roll.present) {
    const std::size_t index = view_->index_of(peer->id).value();
    Seat& seat = view.seats.emplace_back(view_->seats[index]);
    seat.first_shares = view_->shares_of(index, committed_.step + 1);
    if (!holds(*peer, base)) view.needs_snapshot = true;
    if (base == view_->base && view_->founder == peer->id.replica) view.founder = view_->founder;
  }
  for (const Peer* peer : joiners) {
    view.seats.push_back({peer->id, peer->report.value().profile.value().address, view.epoch, {}});
  }
  std::ranges::sort(view.seats, {}, &Seat::member);
  view.paused = view.seats.size() < settings_.min_replicas;
  // No member has begun the step after a commit that is announced only with this view.
  if (base == committed_) {
    deal_leftovers(view);
  } else {
    deal_evenly(view);
  }
  return view;
}

}  // namespace roost::quorum
