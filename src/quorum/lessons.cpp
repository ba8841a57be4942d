#include "quorum/lessons.hpp"

#include <algorithm>

namespace roost::quorum {
namespace {

constexpr std::uint32_t max_failed_lessons = 3;
constexpr std::uint32_t max_moves_without_gain = 8;
// The first may come from compiling. After the second, it is loading that outlasts the buffer.
constexpr std::uint32_t max_overflows = 2;

}  // namespace

void Lessons::on_undelivered(const Undelivered& failure) {
  for (auto& [learner, course] : courses_) {
    if (course.lesson && course.lesson->id == failure.lesson) course.error = failure.error;
  }
}

void Lessons::review(const Peers& learners, const View& view, Time now) {
  for (auto entry = courses_.begin(); entry != courses_.end();) {
    const bool gone = !std::ranges::binary_search(learners, entry->first, {}, &Peer::id);
    if (gone) end_lesson(entry->first, entry->second, now);
    entry = gone ? courses_.erase(entry) : std::next(entry);
  }
  for (Peer* learner : learners) {
    Course& course = courses_[learner->id];
    if (!course.lesson) continue;
    const Learning& learning = learner->report.value().learning;
    const auto is_seated = [&](const MemberId& donor) { return view.index_of(donor).has_value(); };
    const bool given_up = learning.lesson == course.lesson->id && learning.asking;
    if (!std::ranges::all_of(course.lesson->donors, is_seated)) {
      end_lesson(learner->id, course, now);
    } else if (given_up || !course.error.empty()) {
      const std::string error = given_up ? learning.error : course.error;
      end_lesson(learner->id, course, now);
      count_failure(*learner, course, error);
    } else if (course.held_since &&
               now - std::max(*course.held_since, excused_until_) > hold_timeout_) {
      end_lesson(learner->id, course, now);
      expel(*learner, Reason::hung, "the others were waiting for it to catch up");
    }
  }
  const bool waiting = std::ranges::any_of(learners, [&](const Peer* learner) {
    return !courses_[learner->id].lesson && learner->report.value().learning.asking;
  });
  outcome_.changed |= std::exchange(is_any_waiting_, waiting) != waiting;
}

// Without an error, its buffer has overflowed.
void Lessons::count_failure(Peer& learner, Course& course, const std::string& error) {
  if (error.empty()) {
    if (learner.report.value().learning.warm) ++course.overflows;
  } else if (++course.failures > max_failed_lessons) {
    expel(learner, Reason::cut_off, error);
  }
}

void Lessons::begin(const Peers& learners, const std::vector<MemberId>& donors,
                    const Charter& charter, const Mark& state) {
  if (donors.empty()) return;
  for (const Peer* learner : learners) {
    Course& course = courses_[learner->id];
    const Report& report = learner->report.value();
    if (course.lesson || learner->expelled || !report.learning.asking) continue;
    course.lesson = {++last_id_, learner->id, report.profile.value().intakes, donors};
    course.first_round = state.round;
    // After a failure that may have been one donor's, or that of stripes that do not fit together.
    if (!charter.striped || course.failures > 1) {
      course.lesson->donors = {donors[(learner->id.replica + course.failures) % donors.size()]};
    }
    outcome_.changed = true;
  }
}

void Lessons::on_commit(const Peers& learners, const Mark& state, const Charter& charter,
                        Time now) {
  for (const Peer* learner : learners) {
    Course& course = courses_[learner->id];
    if (!course.lesson || course.held_since) continue;
    if (!charter.replays && course.first_round != state.round) {
      end_lesson(learner->id, course, now);
      continue;
    }
    const Report& report = learner->report.value();
    // To wait for one that is not moving would be to wait for the hung.
    if (charter.replays && course.overflows < max_overflows) {
      if (!report.learning.warm || !is_following(*learner)) continue;
      const std::uint64_t reached = report.state.value().round;
      if (std::exchange(course.reached, reached).value_or(reached) == reached) continue;
      const std::uint64_t lag = state.round - reached;
      course.moves_without_gain = lag < course.least_lag ? 0 : course.moves_without_gain + 1;
      course.least_lag = std::min(course.least_lag, lag);
      if (!report.learning.crowded && course.moves_without_gain < max_moves_without_gain) continue;
    }
    course.held_since = now;
    ++holds_;
  }
}

bool Lessons::is_following(const Peer& learner) const {
  const auto course = courses_.find(learner.id);
  const Report& report = learner.report.value();
  return course != courses_.end() && course->second.lesson && report.state &&
         report.learning.lesson == course->second.lesson.value().id && !report.learning.asking;
}

Lessons::Peers Lessons::caught_up(const Peers& learners, const Mark& state, bool job_waits) const {
  Peers found;
  for (Peer* learner : learners) {
    if (is_following(*learner) && learner->holds(state) &&
        (job_waits || learner->report.value().learning.warm)) {
      found.push_back(learner);
    }
  }
  return found;
}

std::vector<Lesson> Lessons::involving(const MemberId& member) const {
  std::vector<Lesson> found;
  // At the start all but one are learners, and none of those may cost a search.
  if (const auto own = courses_.find(member); own != courses_.end()) {
    if (const auto& lesson = own->second.lesson) found.push_back(*lesson);
    return found;
  }
  for (const auto& [learner, course] : courses_) {
    if (course.lesson && std::ranges::binary_search(course.lesson->donors, member)) {
      found.push_back(*course.lesson);
    }
  }
  return found;
}

void Lessons::end_lesson(const MemberId& learner, Course& course, Time now) {
  if (course.held_since) {
    outcome_.pauses.push_back({learner, now - *course.held_since});
    --holds_;
  }
  outcome_.changed = outcome_.changed || course.lesson.has_value();
  course = {.failures = course.failures, .overflows = course.overflows};
}

void Lessons::expel(Peer& learner, Reason reason, const std::string& detail) {
  learner.expelled = Dismissal{reason, detail};
  outcome_.expelled.push_back({learner.id, reason, detail});
}

}  // namespace roost::quorum
