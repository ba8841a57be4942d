// What the lighthouse hears and says. What it decides is in lighthouse_decisions.cpp.

#include "quorum/lighthouse.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace roost::quorum {
namespace {

// False for the reports that a healthy step consists of.
bool is_news(const Report& before, const Report& after) {
  return before.epoch != after.epoch || before.state.has_value() != after.state.has_value() ||
         (after.snapshot && !before.snapshot) || before.unreachable != after.unreachable ||
         before.leaving != after.leaving;
}

}  // namespace

Duration LighthouseSettings::heartbeat() const {
  using std::chrono::milliseconds;
  return std::clamp<Duration>(silence_timeout / 10, milliseconds(10), milliseconds(250));
}

Lighthouse::Lighthouse(LighthouseSettings settings, net::Address address, Record stored, Time now)
    : settings_(settings),
      address_(std::move(address)),
      term_(stored.term + 1),
      roster_(settings.silence_timeout),
      last_tick_(now),
      view_(std::make_shared<const View>(stored.view)),
      committed_(view_->base) {
  for (const Seat& seat : view_->seats) roster_.enter(seat.member, now);
  propose(std::move(stored.view));
}

void Lighthouse::on_report(Report report, Time now) {
  if (phase_ == Phase::claiming || deposed()) return;
  if (report.term > term_) {
    phase_ = Phase::deposed;
    return;
  }
  Peer* peer = roster_.enter(report.member, now);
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

  const bool news = !peer->report || is_news(*peer->report, report);
  const bool had_voted = peer->voted_for_step_after(committed_, view_->epoch);
  peer->report = std::move(report);
  if (!had_voted && peer->voted_for_step_after(committed_, view_->epoch)) ++votes_;
  must_decide_ = must_decide_ || news || votes_ >= view_->seats.size();
  if (news && !view_->index_of(peer->id)) direct(*peer);
}

void Lighthouse::on_disconnect(const MemberId& member) {
  if (Peer* peer = roster_.find(member)) peer->connected = false;
  must_decide_ = true;
}

void Lighthouse::on_death(const MemberId& member, Time now) {
  if (Peer* peer = roster_.enter(member, now)) peer->dead = true;
  must_decide_ = true;
}

void Lighthouse::on_stored(bool swapped, Time now) {
  ROOST_ASSERT(proposed_.has_value());
  View view = std::move(*proposed_);
  proposed_.reset();
  if (!swapped) phase_ = Phase::deposed;
  if (deposed()) return;

  view_ = std::make_shared<const View>(std::move(view));
  effects_.removals.insert(effects_.removals.end(), view_->removed.begin(), view_->removed.end());
  effects_.ending = view_->ending;
  must_decide_ = true;
  if (phase_ == Phase::claiming) {
    phase_ = view_->seats.empty() ? Phase::leading : Phase::recovering;
    roster_.forgive_silence(now);
    return;
  }
  phase_ = Phase::leading;
  trouble_since_.reset();
  for (auto& [replica, peer] : roster_.peers()) peer.donor.reset();
  begin_step(view_->base);
}

void Lighthouse::tick(Time now) {
  // If this process was held up, the members' messages are only waiting to be read.
  const Duration gap = now - std::exchange(last_tick_, now);
  if (gap > settings_.heartbeat() + settings_.silence_timeout / 2) {
    roster_.forgive_silence(now);
    ready_since_.reset();
    stalled_since_.reset();
  }
  must_decide_ = true;
  direct_all();
  report_silent_joiners(now);
}

// They hold nobody up, but their supervisor has no other way to learn that they are frozen.
void Lighthouse::report_silent_joiners(Time now) {
  for (auto& [replica, peer] : roster_.peers()) {
    const bool waiting = (!peer.report || peer.report->profile) && !view_->index_of(peer.id);
    if (waiting && roster_.absence(peer.id, now) == Reason::silent &&
        !std::exchange(peer.silence_reported, true)) {
      effects_.removals.push_back({peer.id, Reason::silent});
    }
  }
}

Lighthouse::Effects Lighthouse::take_effects(Time now) {
  if (now - last_tick_ > settings_.silence_timeout / 2) tick(now);
  if (must_decide_ && !proposed_ && !view_->ending && !deposed()) {
    must_decide_ = false;
    decide(now);
  }
  return std::exchange(effects_, {});
}

void Lighthouse::propose(View view) {
  effects_.store = Record{term_, address_, view};
  proposed_ = std::move(view);
}

void Lighthouse::begin_step(const Mark& state) {
  if (state != committed_) {
    retries_ = 0;
    blame_.clear();
  }
  committed_ = state;
  votes_ = 0;
  ready_since_.reset();
  direct_all();
}

void Lighthouse::stall(Reason reason, Time now) {
  if (!stalled_since_) stalled_since_ = now;
  if (now - *stalled_since_ > settings_.stall_timeout) end(reason);
}

void Lighthouse::end(Reason reason) {
  View last = *view_;
  last.removed.clear();
  last.ending = reason;
  propose(std::move(last));
}

void Lighthouse::direct(const MemberId& member, std::optional<Orders> orders,
                        std::optional<Dismissal> dismissal) {
  const auto heartbeat_ms = settings_.heartbeat() / std::chrono::milliseconds(1);
  effects_.directives.emplace_back(
      member, Directive{term_, ++directives_sent_, static_cast<std::uint32_t>(heartbeat_ms),
                        std::move(orders), std::move(dismissal)});
}

void Lighthouse::direct(const Peer& peer) {
  if (view_->ending) {
    direct(peer.id, {}, Dismissal{*view_->ending, {}});
  } else if (phase_ == Phase::recovering || !peer.report) {
    direct(peer.id, {}, {});
  } else if (view_->index_of(peer.id)) {
    const bool has_view = peer.report->epoch == view_->epoch;
    direct(peer.id, Orders{view_->epoch, committed_, has_view ? nullptr : view_, peer.donor}, {});
  } else {
    direct(peer.id, {}, dismissal_of_unseated(*peer.report));
  }
}

void Lighthouse::direct_all() {
  if (phase_ == Phase::claiming || deposed()) return;
  for (const auto& [replica, peer] : roster_.peers()) {
    if (!peer.dead && peer.connected) direct(peer);
  }
}

std::optional<Dismissal> Lighthouse::dismissal_of_unseated(const Report& report) const {
  if (report.leaving) return Dismissal{Reason::left, {}};
  if (!report.profile) {
    const auto removal = std::ranges::find(view_->removed, report.member, &Removal::member);
    return Dismissal{removal == view_->removed.end() ? Reason::evicted : removal->reason, {}};
  }
  if (view_->epoch == 0) return std::nullopt;
  const auto difference = first_difference(*report.profile, *view_);
  return difference ? std::optional(Dismissal{Reason::mismatch, *difference}) : std::nullopt;
}

}  // namespace roost::quorum
