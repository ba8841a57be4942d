#include "quorum/member.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"

namespace roost::quorum {

Member::Member(MemberId id, Profile profile, Duration patience, Time now)
    : last_report_(now), patience_(patience), last_tick_(now), heard_(now) {
  report_.member = id;
  report_.learning.warm = !profile.charter.replays;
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
  silence_timeout_ = std::chrono::milliseconds(directive.silence_ms);
  dismissal_ = directive.dismissal;
  if (directive.orders) follow(*directive.orders);
}

void Member::follow(const Orders& orders) {
  if (report_.holds_result && report_.state && orders.committed == report_.state->next(epoch())) {
    commit(orders.committed);
  }
  if (orders.view && orders.epoch > epoch()) adopt(orders.view);
  founding_ = orders.founding;
  hold_ = orders.hold;
  learner_waits_ = orders.learner_waits;
  take_lessons(orders.lessons);
}

void Member::commit(const Mark& state) {
  to_apply_ = {state, {epoch(), state.round}, seat_ == 0};
  report_.state = state;
  report_.holds_result = false;
  report_.can_offer = false;
  report_.ready = false;
  point_ = Point::between;
}

void Member::adopt(std::shared_ptr<const View> view) {
  const auto seat = view->index_of(report_.member);
  // A member can be removed and seated again before it has heard of either. Its work and state are
  // then those of a member that no longer exists. One that was chosen to found the job may have
  // gone on in its program meanwhile.
  if (!seat || (view_ && view->seats[*seat].since != view_->seats[seat_].since) ||
      (view->founding && point_ != Point::start)) {
    give_up({Reason::evicted, {}});
    return;
  }
  if (!view_) {
    if (view->founding) report_.state.reset();
    lesson_.reset();
  }
  ROOST_ASSERT(view->founding || report_.state == view->base);
  view_ = std::move(view);
  seat_ = *seat;
  report_.epoch = view_->epoch;
  report_.profile.reset();
  report_.holds_result = false;
  report_.unreachable.clear();
  report_.link_error.clear();
  report_due_ = true;
  plan_round();
}

void Member::take_lessons(const std::vector<Lesson>& lessons) {
  if (view_) {
    taught_ = lessons;
    const auto is_over = [&](std::uint64_t id) {
      return std::ranges::count(lessons, id, &Lesson::id) == 0;
    };
    std::erase_if(offered_, is_over);
    std::erase_if(report_.undelivered,
                  [&](const Undelivered& each) { return is_over(each.lesson); });
    return;
  }
  if (lesson_ && (lessons.empty() || lessons.front().id != lesson_->id)) drop_lesson();
  if (report_.learning.asking && !lessons.empty() && lessons.front().id > report_.learning.lesson) {
    lesson_ = lessons.front();
    has_snapshot_ = false;
    report_.learning.lesson = lesson_->id;
    report_.learning.asking = false;
    report_.learning.error.clear();
    // A state of the earlier lesson must not get it a seat while it loads another.
    report_.state.reset();
    report_due_ = true;
  }
  enrolled_ = !lessons.empty() && lessons.front().id == report_.learning.lesson;
}

void Member::drop_lesson() {
  if (!std::exchange(lesson_, std::nullopt)) return;
  report_.learning.crowded = false;
  ask_if_free();
}

// A lesson that began while the trainer is busy would only fill the buffer.
void Member::ask_if_free() {
  if (view_ || lesson_ || received_ || point_ == Point::between) return;
  report_due_ = report_due_ || !report_.learning.asking;
  report_.learning.asking = true;
}

void Member::plan_round() {
  to_compute_.clear();
  if (point_ != Point::round || !view_) return;
  if (round_.dealt) {
    std::size_t assigned = 0;
    for (const ShareRange range : view_->shares_of(seat_, report_.state.value().round + 1)) {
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
  // Time for which this process was stopped is not the lighthouse's silence.
  if (now - std::exchange(last_tick_, now) > patience_ / 2) heard_ = now;
  if (now - heard_ > patience_) give_up({Reason::no_lighthouse, {}});
  if (now - last_report_ >= heartbeat_) report_due_ = true;
}

std::optional<Report> Member::take_report(Time now) {
  if (dismissal_ || !std::exchange(report_due_, false)) return std::nullopt;
  last_report_ = now;
  ++report_.sequence;
  return report_;
}

void Member::enter(bool keeps_state) {
  ROOST_ASSERT(point_ == Point::between && !to_apply_);
  point_ = Point::entry;
  keeps_state_ = keeps_state;
  report_.can_offer = true;
  report_due_ = report_due_ || (view_ && view_->paused);
  ask_if_free();
}

void Member::begin(Round round) {
  ROOST_ASSERT(point_ == Point::between && !to_apply_);
  point_ = Point::round;
  round_ = round;
  report_.idle = round.idle;
  computed_.clear();
  audited_ = false;
  plan_round();
  ask_if_free();
}

Task Member::next_task() const {
  if (dismissal_) return *dismissal_;
  if (report_.leaving != Leaving::no) return task::Wait{};
  if (to_apply_) return *to_apply_;
  const bool paused = view_ && view_->paused && report_.can_offer;
  if (wants_to_leave_ && (point_ == Point::start || point_ == Point::entry || paused)) {
    return task::Leave{paused && seat_ == 0};
  }
  if (!view_) return next_as_learner();
  if (!report_.state) return task::Found{view_->lost};

  task::Offer offer;
  for (const Lesson& lesson : taught_) {
    if (report_.can_offer && !offered_.contains(lesson.id)) offer.lessons.push_back(lesson);
  }
  if (!offer.lessons.empty()) return offer;
  if (point_ == Point::round) return next_in_round();
  const bool may_go =
      (point_ == Point::start && !view_->founding) || (point_ == Point::entry && !paused && !hold_);
  return may_go ? Task(task::Proceed{}) : task::Wait{};
}

Task Member::next_as_learner() const {
  if (point_ == Point::between) return task::Wait{};
  if (received_ && !has_snapshot_) return task::Restore{lesson_.value_or(Lesson{}).donors};
  if (received_) return point_ == Point::round ? Task(task::Replay{}) : task::Proceed{true};
  if (point_ == Point::round && !(lesson_ && has_snapshot_)) {
    // Donors also hang up on one that is seated, and may hear of that first.
    if (!lesson_ && enrolled_) return task::Wait{};
    return Dismissal{Reason::lost_track, report_.learning.error};
  }
  if (!lesson_) return task::Wait{};
  if (point_ == Point::start && has_snapshot_) {
    // Until the job has begun, it may yet be needed as the founder.
    return founding_ || !report_.profile.value().charter.replays ? Task(task::Wait{})
                                                                 : task::Proceed{true};
  }
  return task::Follow{*lesson_};
}

Task Member::next_in_round() const {
  const std::uint64_t round = report_.state.value().round + 1;
  std::optional<task::Reduce> reduce;
  // A round that has left its entry behind goes on, as nobody could join before its end.
  if (!(view_->paused && report_.can_offer) && !report_.holds_result &&
      report_.unreachable.empty()) {
    reduce = {{epoch(), round}, static_cast<std::uint32_t>(seat_)};
  }
  if (!to_compute_.empty()) {
    return task::Compute{*to_compute_.begin(), view_->shares_of(seat_, round),
                         to_compute_.size() == 1 ? reduce : std::nullopt};
  }
  if (!reduce) return task::Wait{};
  return view_->audits(round) && !audited_ ? Task(task::Audit{}) : *reduce;
}

Task Member::take_task() {
  Task task = next_task();
  if (const auto* dismissal = std::get_if<Dismissal>(&task)) give_up(*dismissal);
  if (std::holds_alternative<task::Proceed>(task)) {
    report_.can_offer = point_ == Point::entry && keeps_state_;
    report_.learning.can_found = false;
    point_ = Point::between;
  }
  return task;
}

void Member::founded() {
  report_.state = view_->base;
  report_.can_offer = true;
  report_due_ = true;
}

void Member::received(std::uint64_t lesson, const Mark& state) {
  if (lesson_ && lesson_->id == lesson) received_ = state;
}

void Member::lesson_failed(std::uint64_t lesson, std::string error) {
  if (!lesson_ || lesson_->id != lesson) return;
  report_.learning.error = std::move(error);
  drop_lesson();
}

void Member::restored() {
  const auto state = std::exchange(received_, std::nullopt);
  if (view_) return;  // It is to found the job instead.
  report_.state = state;
  has_snapshot_ = true;
  report_due_ = true;
  ask_if_free();
}

void Member::replayed() {
  report_.state = std::exchange(received_, std::nullopt).value();
  report_.can_offer = false;
  point_ = Point::between;
  report_due_ = true;
}

void Member::offered(const std::vector<Lesson>& lessons) {
  for (const Lesson& lesson : lessons) offered_.insert(lesson.id);
}

void Member::undelivered(Undelivered failure) {
  if (std::ranges::count(taught_, failure.lesson, &Lesson::id) == 0) return;
  report_.undelivered.push_back(std::move(failure));
  report_due_ = true;
}

void Member::computed(std::uint32_t share, bool took_work) {
  ROOST_ASSERT(to_compute_.erase(share) == 1);
  computed_.insert(share);
  report_.idle = report_.idle && !took_work;
  report_.ready = to_compute_.empty();
}

void Member::reduced(const Attempt& attempt, std::uint64_t digest, bool contested) {
  if (attempt.epoch != epoch()) return;
  report_.holds_result = true;
  report_.digest = digest;
  report_.contested = contested;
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
  report_.learning.warm = true;
  report_.learning.crowded = false;  // That says nothing of how fast it replays.
  report_due_ = true;
}

void Member::set_crowded(bool crowded) {
  report_due_ |= std::exchange(report_.learning.crowded, crowded) != crowded;
}

void Member::set_preparing(bool preparing) {
  report_due_ |= std::exchange(report_.preparing, preparing) != preparing;
}

void Member::set_patient(bool patient) {
  report_due_ |= std::exchange(report_.patient, patient) != patient;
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

std::vector<std::uint64_t> Member::lessons() const {
  std::vector<std::uint64_t> ids;
  ids.reserve(taught_.size());
  for (const Lesson& lesson : taught_) ids.push_back(lesson.id);
  if (lesson_) ids.push_back(lesson_->id);
  return ids;
}

}  // namespace roost::quorum
