#pragma once

#include <deque>
#include <optional>
#include <string>
#include <variant>

#include "actor/supervision.hpp"

namespace roost::actor {

// The phases of an actor's life, in their order. Its driver, which is the thread that runs its code
// in C++ or in Python, does the work of a phase and then asks for the next.
enum class Phase : std::uint8_t {
  starting,           // The driver runs the constructor.
  running,            // It handles messages and alerts, until it is given an Exit.
  stopping_children,  // It waits for the meshes that the actor owns to end.
  cleaning_up,        // It runs the cleanup hook. This is skipped if the constructor failed.
  releasing,          // It destroys the actor's object, so that a successor finds the memory free.
  ended,
};

// What an actor must handle ahead of its messages, even in the middle of one.
using Alert = std::variant<Exit, Failure, Undeliverable>;

struct ExitTimeouts {
  Duration children = std::chrono::seconds(10);  // For the meshes that the actor owns to stop.
  Duration cleanup = std::chrono::seconds(3);
};

// The life cycle of one actor: which phase comes next, which alert it handles when, why it ends,
// and when it is given up as stuck. It has no I/O, clock or locking.
class Lifecycle {
 public:
  // The time that a driver gets to notice a change, on top of the time for the work itself.
  static constexpr Duration slack = std::chrono::seconds(5);

  Lifecycle() = default;
  explicit Lifecycle(Phase phase) : phase_(phase) {}

  Phase phase() const { return phase_; }
  // It is set in every phase after `running`.
  const std::optional<Exit>& exit() const { return exit_; }

  // The driver has done the work of the phase. `error` says what the actor's code raised in it.
  void advance(const std::optional<std::string>& error, const ExitTimeouts& timeouts, Time now);

  // Asks the actor to end. A failure takes the place of a mere stop that the driver has not seen
  // yet; otherwise the first request counts.
  void request_exit(const Exit& exit, std::optional<Time> deadline);
  // Whether the driver must stop running the actor's code.
  bool must_exit();

  void add_alert(Alert alert);
  void drop_alerts() { alerts_.clear(); }
  // Whether take_alert() has something. The actor gets no message until that has been taken.
  bool has_alert() const;
  // An Exit is given again and again. Other alerts are given one at a time, and only while the
  // actor is running: the next one comes after finish_alert().
  std::optional<Alert> take_alert();
  // An alert that was not handled fails the actor. `error` is empty unless the handler raised.
  void finish_alert(const Alert& alert, bool is_handled, const std::string& error, Time now);

  std::optional<Time> deadline() const;
  // Once the deadline has passed, this says how to end the actor without its driver's help.
  std::optional<Exit> overdue(Time now) const;

 private:
  struct Deadline {
    Time time;
    Exit exit;
  };

  bool is_exiting() const { return phase_ > Phase::running; }
  void stop_children(const ExitTimeouts& timeouts, Time now);
  void release(const ExitTimeouts& timeouts, Time now);
  // A failure with this cause, which keeps the cause of an earlier one.
  Exit further_failure(const std::string& cause) const;

  Phase phase_ = Phase::starting;
  bool is_constructed_ = false;
  std::optional<Exit> exit_;
  bool has_seen_exit_ = false;  // From then on, errors are only the result of unwinding.
  std::optional<Deadline> deadline_;
  std::deque<Alert> alerts_;  // None of them is an Exit.
  bool is_handling_alert_ = false;
};

std::string describe(const Failure& failure);
std::string describe(const Undeliverable& lost);

}  // namespace roost::actor
