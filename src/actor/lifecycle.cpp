#include "actor/lifecycle.hpp"

#include <utility>

#include "base/error.hpp"
#include "base/text.hpp"

namespace roost::actor {
namespace {

// Failures are bounded by the ranks that an actor owns, but undeliverable messages are not.
constexpr std::size_t max_undeliverable = 1024;

}  // namespace

void Lifecycle::advance(const std::optional<std::string>& error, const ExitTimeouts& timeouts,
                        Time now) {
  if (error && !is_exiting()) request_exit({ExitKind::failed, *error}, std::nullopt);
  switch (phase_) {
    case Phase::starting:
      // A constructor that was unwound by an exit has built nothing.
      is_constructed_ = !error;
      if (is_constructed_) {
        phase_ = Phase::running;
      } else {
        stop_children(timeouts, now);
      }
      break;
    case Phase::running:
      stop_children(timeouts, now);
      break;
    case Phase::stopping_children:
      if (!is_constructed_) {
        release(timeouts, now);
        break;
      }
      phase_ = Phase::cleaning_up;
      deadline_ = {now + timeouts.cleanup,
                   further_failure(text("its cleanup took longer than the limit of {} s",
                                        in_seconds(timeouts.cleanup)))};
      break;
    case Phase::cleaning_up:
      if (error) exit_ = further_failure(*error);
      release(timeouts, now);
      break;
    case Phase::releasing:
    case Phase::ended:
      phase_ = Phase::ended;
      deadline_.reset();
      break;
  }
}

void Lifecycle::stop_children(const ExitTimeouts& timeouts, Time now) {
  ROOST_ASSERT(exit_.has_value());
  phase_ = Phase::stopping_children;
  has_seen_exit_ = true;
  deadline_ = {now + timeouts.children + slack, {ExitKind::failed, exit_.value().cause}};
}

void Lifecycle::release(const ExitTimeouts& timeouts, Time now) {
  phase_ = Phase::releasing;
  deadline_ = {now + timeouts.children + slack, exit_.value()};
}

Exit Lifecycle::further_failure(const std::string& cause) const {
  const Exit& earlier = exit_.value();
  if (earlier.kind != ExitKind::failed) return {ExitKind::failed, cause};
  return {ExitKind::failed, text("{}\nAfter that, {}", earlier.cause, cause)};
}

void Lifecycle::request_exit(const Exit& exit, std::optional<Time> deadline) {
  if (exit_ && exit.kind != ExitKind::failed) return;
  if (!exit_ || (!has_seen_exit_ && exit_->kind != ExitKind::failed)) exit_ = exit;
  if (deadline) deadline_ = {*deadline, exit};
}

bool Lifecycle::must_exit() {
  if (!exit_ || is_exiting()) return false;
  has_seen_exit_ = true;
  return true;
}

void Lifecycle::add_alert(Alert alert) {
  ROOST_ASSERT(!std::holds_alternative<Exit>(alert));
  if (std::holds_alternative<Undeliverable>(alert) && alerts_.size() >= max_undeliverable) return;
  alerts_.push_back(std::move(alert));
}

bool Lifecycle::has_alert() const {
  if (exit_) return !is_exiting();
  return !alerts_.empty() && phase_ == Phase::running && !is_handling_alert_;
}

std::optional<Alert> Lifecycle::take_alert() {
  if (must_exit()) return exit_.value();
  if (!has_alert()) return std::nullopt;
  Alert alert = std::move(alerts_.front());
  alerts_.pop_front();
  is_handling_alert_ = true;
  return alert;
}

void Lifecycle::finish_alert(const Alert& alert, bool is_handled, const std::string& error,
                             Time now) {
  is_handling_alert_ = false;
  if (is_handled || has_seen_exit_) return;
  const auto* failure = std::get_if<Failure>(&alert);
  std::string cause =
      failure != nullptr
          ? "it did not handle the failure of a mesh that it owns.\n" + describe(*failure)
          : describe(std::get<Undeliverable>(alert));
  if (!error.empty()) cause += "\n" + error;
  request_exit({ExitKind::failed, cause}, now + slack);
}

std::optional<Time> Lifecycle::deadline() const {
  return deadline_ ? std::optional(deadline_->time) : std::nullopt;
}

std::optional<Exit> Lifecycle::overdue(Time now) const {
  return deadline_ && now >= deadline_->time ? std::optional(deadline_->exit) : std::nullopt;
}

std::string describe(const Failure& failure) {
  return text("Rank {} of the mesh '{}' has failed: {}", failure.index, failure.mesh_name,
              failure.cause);
}

std::string describe(const Undeliverable& lost) {
  return text("it sent an undeliverable message to {}: {}", lost.name, lost.cause);
}

}  // namespace roost::actor
