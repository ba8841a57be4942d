#include "recovery/bug_detector.hpp"

#include <set>
#include <vector>

namespace roost::recovery {
namespace {

constexpr double repeat_window_seconds = 600;
constexpr std::size_t steps_that_show_a_bug = 3;

bool is_retry_of(const BugDetector::Occurrence& first, const BugDetector::Occurrence& second) {
  const auto& at = second.position;
  // Outside a share every replica runs the same code, so only a restart is another try.
  const bool is_dealt = at && (at->share || at->in_once);
  return first.position == at && (is_dealt || first.replica == second.replica);
}

}  // namespace

std::optional<std::size_t> BugDetector::add(Occurrence occurrence) {
  if (recent_.size() == remembered) recent_.pop_back();
  const Occurrence& newest = recent_.emplace_front(std::move(occurrence));

  std::vector<std::size_t> alike;  // The oldest first, and `newest` last.
  for (std::size_t age = recent_.size(); age-- > 0;) {
    const Occurrence& seen = recent_[age];
    if (seen.origin == newest.origin && newest.at - seen.at < repeat_window_seconds) {
      alike.push_back(age);
    }
  }
  // One bad GPU raises the same as a program that does not fit, or has a wrong kernel.
  const bool has_one_place = std::ranges::all_of(alike, [&](std::size_t age) {
    const Occurrence& seen = recent_[age];
    return seen.replica == newest.replica && seen.host == newest.host && seen.gpu == newest.gpu;
  });
  if (newest.gpu && has_one_place) return std::nullopt;

  std::set<std::optional<std::uint64_t>> steps;
  for (const std::size_t age : alike) {
    const Occurrence& seen = recent_[age];
    if (age > 0 && is_retry_of(seen, newest)) return age;
    steps.insert(seen.position ? std::optional(seen.position->step) : std::nullopt);
  }
  if (steps.size() >= steps_that_show_a_bug) return alike.front();
  return std::nullopt;
}

}  // namespace roost::recovery
