#include "recovery/failure_detector.hpp"

#include <utility>

namespace roost::recovery {
namespace {

constexpr std::chrono::seconds least_patience{30};  // A supervisor waits for some things itself.
constexpr std::chrono::minutes patience_at_start{10};
constexpr std::chrono::seconds ping_timeout{3};

}  // namespace

void FailureDetector::on_answer(SupervisorId id) {
  const auto supervisor = job_.supervisors.find(id);
  if (supervisor == job_.supervisors.end()) return;
  silences_[id].on_answer();
  if (supervisor->second.role != Role::host || needs_ping_) return;
  for (auto& [suspect, loss] : std::exchange(suspected_, {})) confirmed_.push_back(std::move(loss));
  ticks_since_ping_.reset();
}

void FailureDetector::on_failure(Loss loss) {
  const SupervisorId id = loss.supervisor;
  if (!job_.supervisors.contains(id) || suspected_.contains(id)) return;
  if (!settings_.is_detached || is_expected(loss)) {
    confirmed_.push_back(std::move(loss));
    return;
  }
  suspected_[id] = std::move(loss);
  needs_ping_ = true;
  ticks_since_ping_ = 0;
}

void FailureDetector::on_attached(const std::vector<Loss>& gone) {
  for (const auto& [id, supervisor] : job_.supervisors) silences_[id].on_answer();
  confirmed_.insert(confirmed_.end(), gone.begin(), gone.end());
}

void FailureDetector::tick() {
  std::erase_if(silences_,
                [&](const auto& entry) { return !job_.supervisors.contains(entry.first); });
  if (ticks_since_ping_) ++*ticks_since_ping_;
  const std::uint64_t patience =
      std::max(2 * settings_.ticks_in(settings_.host_timeout), settings_.ticks_in(least_patience));
  for (const auto& [id, supervisor] : job_.supervisors) {
    Silence& silence = silences_[id];
    silence.tick();
    if (silence.ticks >
        (silence.has_ever_answered ? patience : settings_.ticks_in(patience_at_start))) {
      on_failure({id, Cause::silent, "it has stopped answering"});
    }
  }
}

FailureDetector::Verdict FailureDetector::take_verdict() {
  const auto is_gone = [&](SupervisorId id) { return !job_.supervisors.contains(id); };
  std::erase_if(suspected_, [&](const auto& entry) { return is_gone(entry.first); });
  std::vector<Loss> losses;
  std::ptrdiff_t hosts = 0;
  for (Loss& loss : std::exchange(confirmed_, {})) {
    if (is_gone(loss.supervisor)) continue;
    const bool is_host = job_.supervisors.at(loss.supervisor).role == Role::host;
    losses.insert(is_host ? losses.begin() + hosts++ : losses.end(), std::move(loss));
  }
  const bool is_out_of_touch =
      !suspected_.empty() &&
      (ticks_since_ping_ > settings_.ticks_in(ping_timeout) || !can_any_host_answer());
  return {std::move(losses), std::exchange(needs_ping_, false), is_out_of_touch};
}

std::uint64_t FailureDetector::silence_of(SupervisorId id) const {
  const auto silence = silences_.find(id);
  return silence == silences_.end() ? 0 : silence->second.ticks;
}

bool FailureDetector::is_expected(const Loss& loss) const {
  const Host& host = job_.hosts.at(job_.supervisors.at(loss.supervisor).host);
  return host.drain || !host.ready;
}

bool FailureDetector::can_any_host_answer() const {
  return std::ranges::any_of(
      job_.hosts, [&](const auto& entry) { return !suspected_.contains(entry.second.supervisor); });
}

}  // namespace roost::recovery
