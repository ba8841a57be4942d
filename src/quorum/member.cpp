#include "quorum/member.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"

namespace roost::quorum {

Member::Member(MemberId id, Profile profile, Duration patience, Time now)
    : last_report_(now), patience_(patience), last_tick_(now), heard_(now) {
  report_.member = id;
  report_.profile = std::move(profile);
}

void Member::on_directive(const Directive& directive, Time now) {
  if (dismissal_ ||
      std::pair(directive.term, directive.sequence) <= std::pair(report_.term, newest_directive_)) {
    return;
  }
  report_due_ = report_due_ || directive.term > report_.term;
  report_.term = directive.term;
  newest_directive_ = directive.sequence;
  heard_ = now;
  heartbeat_ = std::chrono::milliseconds(directive.heartbeat_ms);
  dismissal_ = directive.dismissal;
  if (directive.orders) follow(*directive.orders);
}

void Member::follow(const Orders& orders) {
  if (report_.holds_result && report_.state && orders.committed == report_.state->next(epoch())) {
    commit(orders.committed);
  }
  if (orders.view && orders.epoch > epoch()) adopt(orders.view);
  if (orders.epoch == epoch() && !donor_) donor_ = orders.donor;
}

void Member::commit(const Mark& state) {
  task::Apply apply{state, {epoch(), state.step}, {}, seat_ == 0};
  for (std::size_t index = 0; index < view_->seats.size(); ++index) {
    if (view_->shares_of(index, state.step).empty()) continue;
    apply.replicas.push_back(view_->seats[index].member.replica);
  }
  to_apply_ = std::move(apply);
  report_.state = state;
  report_.holds_result = false;
  report_.snapshot.reset();
  computed_.clear();
  plan_step();
}

void Member::adopt(std::shared_ptr<const View> view) {
  const auto seat = view->index_of(report_.member);
  // A member can be removed and seated again before it has heard of either. Its work and state are
  // then those of a member that no longer exists.
  if (!seat || (view_ && view->seats[*seat].since != view_->seats[seat_].since)) {
    dismissal_ = Dismissal{Reason::evicted, {}};
    return;
  }
  ROOST_ASSERT(!report_.state || report_.state == view->base);
  view_ = std::move(view);
  seat_ = *seat;
  donor_.reset();
  if (view_->founder == report_.member.replica) report_.state = view_->base;
  report_.epoch = view_->epoch;
  report_.profile.reset();
  report_.holds_result = false;
  report_.unreachable.clear();
  report_.link_error.clear();
  report_due_ = true;
  plan_step();
}

void Member::plan_step() {
  to_compute_.clear();
  report_.ready = false;
  if (!report_.state) return;
  std::size_t assigned = 0;
  for (const ShareRange range : view_->shares_of(seat_, report_.state->step + 1)) {
    assigned += range.size();
    for (std::uint32_t share = range.begin; share < range.end; ++share) {
      if (!computed_.contains(share)) to_compute_.insert(share);
    }
  }
  // A share cannot be taken out of a partial sum, so a member's part of a step only grows.
  ROOST_ASSERT(computed_.size() + to_compute_.size() == assigned);
  report_.ready = to_compute_.empty() && !to_apply_;
}

void Member::tick(Time now) {
  // Time for which this process was stopped is not the lighthouse's silence.
  if (now - std::exchange(last_tick_, now) > patience_ / 2) heard_ = now;
  if (!dismissal_ && now - heard_ > patience_) dismissal_ = Dismissal{Reason::no_lighthouse, {}};
  if (now - last_report_ >= heartbeat_) report_due_ = true;
}

std::optional<Report> Member::take_report(Time now) {
  if (dismissal_ || !std::exchange(report_due_, false)) return std::nullopt;
  last_report_ = now;
  ++report_.sequence;
  return report_;
}

Task Member::next_task() const {
  if (dismissal_) return *dismissal_;
  if (to_apply_) return *to_apply_;
  if (!view_ || report_.leaving) return task::Wait{};
  if (!report_.state) {
    if (!donor_ || !report_.unreachable.empty()) return task::Wait{};
    return task::Heal{epoch(), view_->base, *donor_};
  }
  if (view_->needs_snapshot && report_.state == view_->base && !report_.snapshot) {
    return task::Offer{};
  }
  if (!to_compute_.empty()) return task::Compute{*to_compute_.begin()};
  if (view_->paused || report_.holds_result || !report_.unreachable.empty()) return task::Wait{};
  return task::Reduce{{epoch(), report_.state->step + 1}, static_cast<std::uint32_t>(seat_), view_};
}

void Member::healed(std::uint64_t epoch) {
  if (epoch != report_.epoch || report_.state) return;
  report_.state = view_->base;
  report_due_ = true;
  plan_step();
}

void Member::offered(rdma::Handle snapshot) {
  // No commit can have come in between: the step's vote follows the offer.
  report_.snapshot = std::move(snapshot);
  report_due_ = true;
}

void Member::computed(std::uint32_t share) {
  ROOST_ASSERT(to_compute_.erase(share) == 1);
  computed_.insert(share);
  report_.ready = to_compute_.empty();
}

void Member::reduced(const Attempt& attempt) {
  if (attempt.epoch != epoch()) return;
  report_.holds_result = true;
  report_due_ = true;
}

void Member::unreachable(std::uint64_t epoch, const MemberId& peer, std::string error) {
  if (epoch != report_.epoch || std::ranges::count(report_.unreachable, peer) > 0) return;
  if (report_.unreachable.empty()) report_.link_error = std::move(error);
  report_.unreachable.push_back(peer);
  report_due_ = true;
}

void Member::applied() {
  to_apply_.reset();
  report_.ready = to_compute_.empty();
}

void Member::leave() {
  report_.leaving = true;
  report_due_ = true;
}

}  // namespace roost::quorum
