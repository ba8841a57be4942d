#pragma once

#include <memory>
#include <optional>
#include <set>
#include <variant>
#include <vector>

#include "base/clock.hpp"
#include "collective/attempt.hpp"
#include "quorum/messages.hpp"

namespace roost::quorum {

using collective::Attempt;

// What a member wants its trainer to do, and the call that reports it done.
namespace task {

struct Wait {};

struct Found {        // founded()
  bool lost = false;  // Its own state will not do, but only a checkpoint.
};

struct Follow {  // received() or lesson_failed(), once the lesson's next part is here or cannot be.
  Lesson lesson;
};

struct Restore {  // restored(), after loading the snapshot that was received.
  std::vector<MemberId> donors;
};

struct Replay {};  // replayed(), with the update that was received.

struct Offer {  // offered()
  std::vector<Lesson> lessons;
};

// Answers the start of the program, and each enter().
struct Proceed {
  bool replaying = false;
};

struct Leave {        // leave()
  bool last = false;  // Nobody else may live to keep the state.
};

struct Reduce {  // reduced() or unreachable()
  Attempt attempt;
  std::uint32_t seat = 0;
};

struct Compute {  // computed()
  std::uint32_t share = 0;
  ShareList plan;              // All of this member's shares in the round.
  std::optional<Reduce> then;  // For the last share, so that the two can overlap.
};

struct Audit {};  // audited(), after hashing the weights in full.

struct Apply {  // applied()
  Mark state;
  Attempt attempt;
  bool leader = false;
};

}  // namespace task

using Task = std::variant<task::Wait, task::Found, task::Follow, task::Restore, task::Replay,
                          task::Offer, task::Proceed, task::Leave, task::Compute, task::Audit,
                          task::Reduce, task::Apply, Dismissal>;

struct Round {
  bool dealt = true;  // Otherwise each seat brings what it has, and there is nothing to compute.
  bool idle = false;  // It has taken no work so far.
};

// One replica's side of the protocol. No I/O, no clock and no locking.
//
// Its trainer takes tasks up to a first Proceed. After that it alternates, as its program has it,
// between enter() with the tasks up to a Proceed, and begin() with those up to an Apply or Replay.
class Member {
 public:
  // It gives up after `patience` without a word from any lighthouse.
  Member(MemberId id, Profile profile, Duration patience, Time now);

  void on_directive(const Directive& directive, Time now);
  void tick(Time now);
  // For a new connection, on which nothing has been said yet.
  void report_soon() { report_due_ = true; }
  std::optional<Report> take_report(Time now);

  // The trainer is at a point where a joiner could start. With `keeps_state` it can offer that
  // state until the next commit; otherwise only until the Proceed.
  void enter(bool keeps_state);
  void begin(Round round);

  // The same until it is reported done or the lighthouse speaks.
  Task next_task() const;
  // As next_task(), but a Proceed counts as done at once, so that no lesson can slip in between.
  Task take_task();

  // Work for an epoch or a lesson that has passed is ignored.
  void founded();
  void received(std::uint64_t lesson, const Mark& state);
  void lesson_failed(std::uint64_t lesson, std::string error);
  void restored();
  void replayed();
  void offered(const std::vector<Lesson>& lessons);
  void undelivered(Undelivered failure);
  void computed(std::uint32_t share, bool took_work);
  void audited() { audited_ = true; }
  void reduced(const Attempt& attempt, std::uint64_t digest, bool contested);
  void unreachable(std::uint64_t epoch, const MemberId& peer, std::string error);
  void applied();

  void warmed();
  void set_crowded(bool crowded);
  void set_preparing(bool preparing);
  void set_patient(bool patient);
  // In an all-reduce outside a round, which starts the hang deadline of the others.
  void set_blocked(bool blocked);
  void set_silent_rank(std::optional<std::uint32_t> rank);
  // It gets a Leave where that costs nobody any work.
  void ask_to_leave() { wants_to_leave_ = true; }
  void leave(Leaving how);
  void give_up(Dismissal dismissal);

  std::uint64_t epoch() const { return report_.epoch; }
  const std::shared_ptr<const View>& view() const { return view_; }
  const std::optional<Mark>& state() const { return report_.state; }
  const std::optional<Dismissal>& dismissal() const { return dismissal_; }
  bool expects_lesson() const { return view_ && learner_waits_; }
  // The ids of those that it gives or takes.
  std::vector<std::uint64_t> lessons() const;
  Duration heartbeat() const { return heartbeat_; }
  Duration silence_timeout() const { return silence_timeout_; }

 private:
  enum class Point : std::uint8_t { start, between, entry, round };

  void follow(const Orders& orders);
  void commit(const Mark& state);
  void adopt(std::shared_ptr<const View> view);
  void take_lessons(const std::vector<Lesson>& lessons);
  void drop_lesson();
  void ask_if_free();
  void plan_round();
  Task next_as_learner() const;
  Task next_in_round() const;

  Report report_;
  bool report_due_ = true;
  Time last_report_;

  Duration patience_;
  Duration heartbeat_ = std::chrono::milliseconds(100);
  Duration silence_timeout_ = patience_;
  Time last_tick_;
  Time heard_;
  std::uint64_t newest_directive_ = 0;  // Its sequence, within report_.term.
  bool founding_ = false;
  bool hold_ = false;
  bool learner_waits_ = false;
  std::optional<Dismissal> dismissal_;

  Point point_ = Point::start;
  bool keeps_state_ = false;
  bool wants_to_leave_ = false;
  Round round_;

  // As a learner.
  std::optional<Lesson> lesson_;
  std::optional<Mark> received_;  // What it will be at, once it has used what it has received.
  bool enrolled_ = false;      // The lighthouse has yet to end that lesson, even if it has failed.
  bool has_snapshot_ = false;  // Of this lesson, and loaded.

  // With a seat.
  std::shared_ptr<const View> view_;
  std::size_t seat_ = 0;
  std::vector<Lesson> taught_;
  std::set<std::uint64_t> offered_;
  std::set<std::uint32_t> computed_;  // Of the round after report_.state.
  std::set<std::uint32_t> to_compute_;
  bool audited_ = false;
  // report_.state counts this commit already: a member that has it can always apply it.
  std::optional<task::Apply> to_apply_;
};

}  // namespace roost::quorum
