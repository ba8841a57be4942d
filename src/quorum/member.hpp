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

// The tasks that a member gives to its trainer. Each names the call that reports it as done.
namespace task {

struct Wait {};  // There is nothing to do.

// Make this replica's state the job's first state, and then call bootstrapped().
struct Bootstrap {
  bool lost = false;  // Committed state was lost, so the trainer has to load a checkpoint.
};

// Wait for the transfer's next snapshot or update, and then call received() or transfer_failed().
struct Receive {
  StateTransfer transfer;
};

// Load the snapshot that was received, and then call restored().
struct Restore {
  std::vector<MemberId> donors;
};

struct Replay {};  // Apply the update that was received, and then call replayed().

// Send the current state to the learners of these transfers, and then call snapshot_sent().
struct SendSnapshot {
  std::vector<StateTransfer> transfers;
};

// Go on with the program. This answers the start of the program, and each enter().
struct Proceed {
  bool replaying = false;
};

// This is a good point to leave, as was asked for. Call leave().
struct Leave {
  bool last = false;  // It may be the last holder of the state, and so should save that.
};

// Run the round's all-reduce, and then call reduced() or unreachable().
struct Reduce {
  Attempt attempt;
  std::uint32_t voter_index = 0;
};

// Compute one share, and then call computed().
struct Compute {
  std::uint32_t share = 0;
  ShareList plan;        // All of this member's shares in the round.
  bool is_last = false;  // No other follows, unless a voter fails.
  // It is set for the last share, so that the all-reduce can overlap with it.
  std::optional<Reduce> then;
};

struct HashWeights {};  // Hash all weights, and then call weights_hashed().

// The round is committed. Apply its sum, and then call applied().
struct Apply {
  CommitId state;
  Attempt attempt;
  bool is_first_voter = false;
};

}  // namespace task

using Task = std::variant<task::Wait, task::Bootstrap, task::Receive, task::Restore, task::Replay,
                          task::SendSnapshot, task::Proceed, task::Leave, task::Compute,
                          task::HashWeights, task::Reduce, task::Apply, Dismissal>;

struct Round {
  // Whether its shares are dealt to the voters. Otherwise each voter brings a vector that it
  // already has, and there is nothing to compute.
  bool dealt = true;
  bool idle = false;  // This member has done no work for it so far.
};

// One replica's side of the commit protocol, which lighthouse.hpp explains. It has no I/O, clock or
// locks. driver/member_client.hpp connects it to a lighthouse.
//
// The member turns the lighthouse's directives into tasks for its trainer, and the trainer's
// progress into reports. It starts as a learner, which loads a snapshot and replays updates. Once
// admitted it is a voter, which computes shares, reduces, and applies what is committed. A member
// that has been removed stays out: the replica comes back as a new incarnation.
//
// The trainer first takes tasks until it gets a Proceed. From then on its program decides between
// two calls. After enter() it takes tasks until a Proceed, and after begin() until an Apply or a
// Replay.
class Member {
 public:
  // It gives up after `timeout` without a message from any lighthouse.
  Member(MemberId id, JoinRequest join_request, Duration timeout, Time now);

  void on_directive(const Directive& directive, Time now);
  void tick(Time now);
  // Call this for a new connection, over which no report has been sent yet.
  void report_soon() { report_due_ = true; }
  std::optional<Report> take_report(Time now);

  // The trainer is at an *entry point*, such as the top of a step, from which a learner could
  // start. It can give a snapshot of that state until the Proceed.
  void enter();
  void begin(Round round);

  // The task stays the same until it is reported as done, or a directive changes it.
  Task next_task() const;
  // This is like next_task(), except that a Proceed counts as done at once. So no state transfer
  // can start between the two.
  Task take_task();

  // These report tasks as done. Work for an epoch or a transfer that is over is ignored.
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
  // The trainer waits in an all-reduce outside a round. This starts the others' hang deadline.
  void set_blocked(bool blocked);
  void set_silent_rank(std::optional<std::uint32_t> rank);
  // The trainer will get a Leave at a point where that costs no replica any work.
  void ask_to_leave() { wants_to_leave_ = true; }
  void leave(Leaving how);
  void give_up(Dismissal dismissal);

  std::uint64_t epoch() const { return report_.epoch; }
  const std::shared_ptr<const View>& view() const { return view_; }
  const std::optional<CommitId>& state() const { return report_.state; }
  const std::optional<Dismissal>& dismissal() const { return dismissal_; }
  bool expects_transfer() const { return view_ && learner_waits_; }
  // Returns the ids of the transfers in which it is a donor or the learner.
  std::vector<std::uint64_t> transfers() const;
  Duration heartbeat() const { return heartbeat_; }
  Duration silence_timeout() const { return silence_timeout_; }

 private:
  // Where the trainer is in its program.
  enum class Point : std::uint8_t {
    start,    // It waits for its first Proceed.
    between,  // It runs its own code, and takes no tasks.
    entry,    // It has called enter().
    round,    // It has called begin().
  };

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
  // The sequence number of the newest directive in report_.term.
  std::uint64_t newest_directive_ = 0;
  bool bootstrapping_ = false;
  bool hold_ = false;
  bool learner_waits_ = false;
  std::optional<Dismissal> dismissal_;

  Point point_ = Point::start;
  bool wants_to_leave_ = false;
  Round round_;

  // Its state as a learner.
  std::optional<StateTransfer> transfer_;
  // The state that it will have once it has used the payload that it has received.
  std::optional<CommitId> received_;
  // The lighthouse has not ended the transfer yet, although it may have failed here.
  bool transfer_is_open_ = false;
  bool has_snapshot_ = false;  // It has loaded the snapshot of the current transfer.

  // Its state as a voter.
  std::shared_ptr<const View> view_;
  std::size_t index_ = 0;
  std::vector<StateTransfer> donating_;
  std::set<std::uint64_t> snapshot_sent_;
  std::set<std::uint32_t> computed_;  // Its shares of the round after report_.state.
  std::set<std::uint32_t> to_compute_;
  bool weights_hashed_ = false;
  // report_.state already includes this commit, since nothing can stop the trainer from applying
  // it.
  std::optional<task::Apply> to_apply_;
};

}  // namespace roost::quorum
