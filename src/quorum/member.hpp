#pragma once

#include <memory>
#include <optional>
#include <set>
#include <variant>
#include <vector>

#include "base/clock.hpp"
#include "collective/protocol/attempt.hpp"
#include "quorum/messages.hpp"

namespace roost::quorum {

using collective::Attempt;

// What a member wants its trainer to do, and the call that reports it done.
namespace task {

struct Wait {};

struct Bootstrap {    // bootstrapped()
  bool lost = false;  // Its own state will not do, but only a checkpoint.
};

struct Receive {  // received() or transfer_failed(), once the state transfer's next part is here or
                  // cannot be.
  StateTransfer transfer;
};

struct Restore {  // restored(), after loading the snapshot that was received.
  std::vector<MemberId> donors;
};

struct Replay {};  // replayed(), with the update that was received.

struct SendSnapshot {  // snapshot_sent()
  std::vector<StateTransfer> transfers;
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
  std::uint32_t voter_index = 0;
};

struct Compute {  // computed()
  std::uint32_t share = 0;
  ShareList plan;              // All of this member's shares in the round.
  std::optional<Reduce> then;  // For the last share, so that the two can overlap.
};

struct HashWeights {};  // weights_hashed(), after hashing the weights in full.

struct Apply {  // applied()
  CommitId state;
  Attempt attempt;
  bool is_first_voter = false;
};

}  // namespace task

using Task = std::variant<task::Wait, task::Bootstrap, task::Receive, task::Restore, task::Replay,
                          task::SendSnapshot, task::Proceed, task::Leave, task::Compute,
                          task::HashWeights, task::Reduce, task::Apply, Dismissal>;

struct Round {
  bool dealt = true;  // Otherwise each voter brings what it has, and there is nothing to compute.
  bool idle = false;  // It has taken no work so far.
};

// One replica's side of the protocol. No I/O, no clock and no locking.
//
// Its trainer takes tasks up to a first Proceed. After that it alternates, as its program has it,
// between enter() with the tasks up to a Proceed, and begin() with those up to an Apply or Replay.
class Member {
 public:
  // It gives up after `timeout` without a word from any lighthouse.
  Member(MemberId id, JoinRequest join_request, Duration timeout, Time now);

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
  // As next_task(), but a Proceed counts as done at once, so that no state transfer can slip in
  // between.
  Task take_task();

  // Work for an epoch or a state transfer that has passed is ignored.
  void bootstrapped();
  void received(std::uint64_t transfer, const CommitId& state);
  void transfer_failed(std::uint64_t transfer, std::string error);
  void restored();
  void replayed();
  void snapshot_sent(const std::vector<StateTransfer>& transfers);
  void transfer_undelivered(TransferFailure failure);
  void computed(std::uint32_t share, bool took_work);
  void weights_hashed() { weights_hashed_ = true; }
  void reduced(const Attempt& attempt, std::uint64_t digest, bool digest_mismatch);
  void unreachable(std::uint64_t epoch, const MemberId& peer, std::string error);
  void applied();

  void warmed();
  void set_backlogged(bool backlogged);
  void set_preparing(bool preparing);
  void suspend_deadline(bool deadline_suspended);
  // In an all-reduce outside a round, which starts the hang deadline of the others.
  void set_blocked(bool blocked);
  void set_silent_rank(std::optional<std::uint32_t> rank);
  // It gets a Leave where that costs nobody any work.
  void ask_to_leave() { wants_to_leave_ = true; }
  void leave(Leaving how);
  void give_up(Dismissal dismissal);

  std::uint64_t epoch() const { return report_.epoch; }
  const std::shared_ptr<const View>& view() const { return view_; }
  const std::optional<CommitId>& state() const { return report_.state; }
  const std::optional<Dismissal>& dismissal() const { return dismissal_; }
  bool expects_transfer() const { return view_ && learner_waits_; }
  // The ids of those that it gives or takes.
  std::vector<std::uint64_t> transfers() const;
  Duration heartbeat() const { return heartbeat_; }
  Duration silence_timeout() const { return silence_timeout_; }

 private:
  enum class Point : std::uint8_t { start, between, entry, round };

  void apply_status(const JobStatus& status);
  void commit(const CommitId& state);
  void adopt(std::shared_ptr<const View> view);
  void take_transfers(const std::vector<StateTransfer>& transfers);
  void drop_transfer();
  void ask_if_free();
  void plan_round();
  Task next_as_learner() const;
  Task next_in_round() const;

  Report report_;
  bool report_due_ = true;
  Time last_report_;

  Duration timeout_;
  Duration heartbeat_ = std::chrono::milliseconds(100);
  Duration silence_timeout_ = timeout_;
  Time last_tick_;
  Time heard_;
  std::uint64_t newest_directive_ = 0;  // Its sequence, within report_.term.
  bool bootstrapping_ = false;
  bool hold_ = false;
  bool learner_waits_ = false;
  std::optional<Dismissal> dismissal_;

  Point point_ = Point::start;
  bool keeps_state_ = false;
  bool wants_to_leave_ = false;
  Round round_;

  // As a learner.
  std::optional<StateTransfer> transfer_;
  std::optional<CommitId> received_;  // What it will be at, once it has used what it has received.
  bool transfer_is_open_ =
      false;  // The lighthouse has yet to end that state transfer, even if it has failed.
  bool has_snapshot_ = false;  // Of this state transfer, and loaded.

  // With a voter.
  std::shared_ptr<const View> view_;
  std::size_t index_ = 0;
  std::vector<StateTransfer> donating_;
  std::set<std::uint64_t> snapshot_sent_;
  std::set<std::uint32_t> computed_;  // Of the round after report_.state.
  std::set<std::uint32_t> to_compute_;
  bool weights_hashed_ = false;
  // report_.state counts this commit already: a member that has it can always apply it.
  std::optional<task::Apply> to_apply_;
};

}  // namespace roost::quorum
