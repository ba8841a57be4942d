#include "quorum/member.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"

namespace roost::quorum {

Member::Member(MemberId id, JoinRequest join_request, Duration timeout, Time now)
    : last_report_(now), timeout_(timeout), last_tick_(now), heard_(now) {
  report_.member = id;
  report_.learner_status.warm = !join_request.config.replays;
  report_.join_request = std::move(join_request);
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
  silence_timeout_ = std::chrono::milliseconds(directive.silence_ms);
  dismissal_ = directive.dismissal;
  if (directive.status) apply_status(*directive.status);
}

void Member::apply_status(const JobStatus& status) {
  if (report_.holds_result && report_.state && status.committed == report_.state->next(epoch())) {
    commit(status.committed);
  }
  if (auto view = announced_view(status, view_)) adopt(std::move(view));
  bootstrapping_ = status.bootstrapping;
  hold_ = status.hold;
  learner_waits_ = status.learner_waits;
  take_transfers(status.transfers);
}

void Member::commit(const CommitId& state) {
  to_apply_ = {state, {epoch(), state.round}, index_ == 0};
  report_.state = state;
  report_.holds_result = false;
  report_.ready = false;
  point_ = Point::between;
}

void Member::adopt(std::shared_ptr<const View> view) {
  const auto index = view->index_of(report_.member);
  // A member can be removed and admitted again before it has heard of either, and its work and
  // state then belong to a voter that no longer exists. Also, one that was chosen as the bootstrap
  // source may have gone on in its program meanwhile.
  if (!index || (view_ && view->voters[*index].since != view_->voters[index_].since) ||
      (view->bootstrapping && point_ != Point::start)) {
    give_up({Reason::evicted, {}});
    return;
  }
  if (!view_) {
    if (view->bootstrapping) report_.state.reset();
    transfer_.reset();
  }
  ROOST_ASSERT(view->bootstrapping || report_.state == view->base);
  view_ = std::move(view);
  index_ = *index;
  report_.epoch = view_->epoch;
  report_.join_request.reset();
  report_.holds_result = false;
  report_.unreachable.clear();
  report_.link_error.clear();
  report_due_ = true;
  plan_round();
}

void Member::take_transfers(const std::vector<StateTransfer>& transfers) {
  if (view_) {
    donating_ = transfers;
    const auto is_over = [&](std::uint64_t id) {
      return std::ranges::count(transfers, id, &StateTransfer::id) == 0;
    };
    std::erase_if(snapshot_sent_, is_over);
    std::erase_if(report_.failed_transfers,
                  [&](const TransferFailure& each) { return is_over(each.transfer); });
    return;
  }
  if (transfer_ && (transfers.empty() || transfers.front().id != transfer_->id)) drop_transfer();
  if (report_.learner_status.wants_transfer && !transfers.empty() &&
      transfers.front().id > report_.learner_status.transfer) {
    transfer_ = transfers.front();
    has_snapshot_ = false;
    report_.learner_status.transfer = transfer_->id;
    report_.learner_status.wants_transfer = false;
    report_.learner_status.error.clear();
    // A state from the earlier transfer must not get it admitted while it loads another.
    report_.state.reset();
    report_due_ = true;
  }
  transfer_is_open_ = !transfers.empty() && transfers.front().id == report_.learner_status.transfer;
}

void Member::drop_transfer() {
  if (!std::exchange(transfer_, std::nullopt)) return;
  report_.learner_status.backlogged = false;
  ask_if_free();
}

// A learner asks for a transfer only while its trainer waits. A transfer that began while the
// trainer is busy would only fill the buffer.
void Member::ask_if_free() {
  if (view_ || transfer_ || received_ || point_ == Point::between) return;
  report_due_ = report_due_ || !report_.learner_status.wants_transfer;
  report_.learner_status.wants_transfer = true;
}

void Member::plan_round() {
  to_compute_.clear();
  if (point_ != Point::round || !view_) return;
  if (round_.dealt) {
    std::size_t assigned = 0;
    for (const ShareRange range : view_->shares_of(index_, report_.state.value().round + 1)) {
      assigned += range.size();
      for (std::uint32_t share = range.begin; share < range.end; ++share) {
        if (!computed_.contains(share)) to_compute_.insert(share);
      }
    }
    // A share cannot be taken out of a partial sum, so a member's part of a round only grows.
    ROOST_ASSERT(computed_.size() + to_compute_.size() == assigned);
  }
  report_.ready = to_compute_.empty();
}

void Member::tick(Time now) {
  // Time for which this process was stopped does not count as the lighthouse's silence.
  if (now - std::exchange(last_tick_, now) > timeout_ / 2) heard_ = now;
  if (now - heard_ > timeout_) give_up({Reason::no_lighthouse, {}});
  if (now - last_report_ >= heartbeat_) report_due_ = true;
}

std::optional<Report> Member::take_report(Time now) {
  if (dismissal_ || !std::exchange(report_due_, false)) return std::nullopt;
  last_report_ = now;
  ++report_.sequence;
  return report_;
}

void Member::enter() {
  ROOST_ASSERT(point_ == Point::between && !to_apply_);
  point_ = Point::entry;
  report_.can_snapshot = true;
  report_due_ = report_due_ || (view_ && view_->paused);
  ask_if_free();
}

void Member::begin(Round round) {
  ROOST_ASSERT(point_ == Point::between && !to_apply_);
  point_ = Point::round;
  round_ = round;
  report_.idle = round.idle;
  computed_.clear();
  weights_hashed_ = false;
  plan_round();
  ask_if_free();
}

Task Member::next_task() const {
  if (dismissal_) return *dismissal_;
  if (report_.leaving != Leaving::no) return task::Wait{};
  if (to_apply_) return *to_apply_;
  const bool paused = view_ && view_->paused && report_.can_snapshot;
  if (wants_to_leave_ && (point_ == Point::start || point_ == Point::entry)) {
    return task::Leave{paused && index_ == 0};
  }
  if (!view_) return next_as_learner();
  if (!report_.state) return task::Bootstrap{view_->lost};

  task::SendSnapshot send_snapshot;
  for (const StateTransfer& transfer : donating_) {
    if (report_.can_snapshot && !snapshot_sent_.contains(transfer.id))
      send_snapshot.transfers.push_back(transfer);
  }
  if (!send_snapshot.transfers.empty()) return send_snapshot;
  if (point_ == Point::round) return next_in_round();
  const bool may_go = (point_ == Point::start && !view_->bootstrapping) ||
                      (point_ == Point::entry && !paused && !hold_);
  return may_go ? Task(task::Proceed{}) : task::Wait{};
}

Task Member::next_as_learner() const {
  if (point_ == Point::between) return task::Wait{};
  if (received_ && !has_snapshot_) return task::Restore{transfer_.value_or(StateTransfer{}).donors};
  if (received_) return point_ == Point::round ? Task(task::Replay{}) : task::Proceed{true};
  if (point_ == Point::round && !(transfer_ && has_snapshot_)) {
    // Donors also hang up on a learner that has been admitted, and they may hear of that first.
    if (!transfer_ && transfer_is_open_) return task::Wait{};
    return Dismissal{Reason::lost_track, report_.learner_status.error};
  }
  if (!transfer_) return task::Wait{};
  if (point_ == Point::start && has_snapshot_) {
    // Until the job has begun, this member may still be needed as the bootstrap source.
    return bootstrapping_ || !report_.join_request.value().config.replays ? Task(task::Wait{})
                                                                          : task::Proceed{true};
  }
  return task::Receive{*transfer_};
}

Task Member::next_in_round() const {
  const std::uint64_t round = report_.state.value().round + 1;
  std::optional<task::Reduce> reduce;
  // A round goes on during a pause, since nobody could join before it ends.
  if (!report_.holds_result && report_.unreachable.empty()) {
    reduce = {{epoch(), round}, static_cast<std::uint32_t>(index_)};
  }
  if (!to_compute_.empty()) {
    return task::Compute{*to_compute_.begin(), view_->shares_of(index_, round),
                         to_compute_.size() == 1, to_compute_.size() == 1 ? reduce : std::nullopt};
  }
  if (!reduce) return task::Wait{};
  return view_->needs_full_hash(round) && !weights_hashed_ ? Task(task::HashWeights{}) : *reduce;
}

Task Member::take_task() {
  Task task = next_task();
  if (const auto* dismissal = std::get_if<Dismissal>(&task)) give_up(*dismissal);
  if (std::holds_alternative<task::Proceed>(task)) {
    report_.can_snapshot = false;
    report_.learner_status.can_bootstrap = false;
    point_ = Point::between;
  }
  return task;
}

void Member::bootstrapped() {
  report_.state = view_->base;
  report_.can_snapshot = true;
  report_due_ = true;
}

void Member::received(std::uint64_t transfer, const CommitId& state) {
  if (transfer_ && transfer_->id == transfer) received_ = state;
}

void Member::transfer_failed(std::uint64_t transfer, std::string error) {
  if (!transfer_ || transfer_->id != transfer) return;
  report_.learner_status.error = std::move(error);
  drop_transfer();
}

void Member::restored() {
  const auto state = std::exchange(received_, std::nullopt);
  if (view_) return;  // It has been chosen to bootstrap the job instead.
  report_.state = state;
  has_snapshot_ = true;
  report_due_ = true;
  ask_if_free();
}

void Member::replayed() {
  report_.state = std::exchange(received_, std::nullopt).value();
  point_ = Point::between;
  report_due_ = true;
}

void Member::snapshot_sent(const std::vector<StateTransfer>& transfers) {
  for (const StateTransfer& transfer : transfers) snapshot_sent_.insert(transfer.id);
}

void Member::transfer_undelivered(TransferFailure failure) {
  if (std::ranges::count(donating_, failure.transfer, &StateTransfer::id) == 0) return;
  report_.failed_transfers.push_back(std::move(failure));
  report_due_ = true;
}

void Member::computed(std::uint32_t share, bool took_work) {
  ROOST_ASSERT(to_compute_.erase(share) == 1);
  computed_.insert(share);
  report_.idle = report_.idle && !took_work;
  report_.ready = to_compute_.empty();
}

void Member::reduced(const Attempt& attempt, std::uint64_t digest, bool digest_mismatch) {
  if (attempt.epoch != epoch()) return;
  report_.holds_result = true;
  report_.digest = digest;
  report_.digest_mismatch = digest_mismatch;
  report_due_ = true;
}

void Member::unreachable(std::uint64_t epoch, const MemberId& peer, std::string error) {
  if (epoch != report_.epoch || std::ranges::count(report_.unreachable, peer) > 0) return;
  if (report_.unreachable.empty()) report_.link_error = std::move(error);
  report_.unreachable.push_back(peer);
  report_due_ = true;
}

void Member::applied() { to_apply_.reset(); }

void Member::warmed() {
  report_.learner_status.warm = true;
  // A backlog from warming up says nothing about how fast it replays.
  report_.learner_status.backlogged = false;
  report_due_ = true;
}

void Member::set_backlogged(bool backlogged) {
  report_due_ |= std::exchange(report_.learner_status.backlogged, backlogged) != backlogged;
}

void Member::set_preparing(bool preparing) {
  report_due_ |= std::exchange(report_.preparing, preparing) != preparing;
}

void Member::suspend_deadline(bool deadline_suspended) {
  report_due_ |=
      std::exchange(report_.deadline_suspended, deadline_suspended) != deadline_suspended;
}

void Member::set_blocked(bool blocked) {
  report_.ready = blocked;
  report_.idle = false;
}

void Member::set_silent_rank(std::optional<std::uint32_t> rank) {
  report_due_ |= std::exchange(report_.silent_rank, rank) != rank;
}

void Member::leave(Leaving how) {
  report_.leaving = how;
  report_due_ = true;
}

void Member::give_up(Dismissal dismissal) {
  if (!dismissal_) dismissal_ = std::move(dismissal);
}

std::vector<std::uint64_t> Member::transfers() const {
  std::vector<std::uint64_t> ids;
  ids.reserve(donating_.size());
  for (const StateTransfer& transfer : donating_) ids.push_back(transfer.id);
  if (transfer_) ids.push_back(transfer_->id);
  return ids;
}

}  // namespace roost::quorum
