#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "quorum/lighthouse/peer_table.hpp"

namespace roost::quorum {

// The voters had to wait for a learner.
struct Pause {
  MemberId learner;
  Duration duration{};
};

// Returns those of the candidates that donate. More would each send too little to be worth a link.
// They are spread out, and so mostly on different hosts.
std::vector<MemberId> choose_donors(const std::vector<MemberId>& candidates);
// Tells whether it is chosen when all voters are candidates.
bool is_donor(const View& view, const MemberId& member);

// Decides how learners get the job's state while training goes on.
//
// A state transfer starts with a commit. Its donors send a snapshot, and then each round's update.
// The learner loads the snapshot and replays the updates, and once it holds the committed state it
// can be admitted. If it cannot catch up, the scheduler *holds* the voters at the top of a step
// until it has. A transfer that fails is started again, and after a few failures the learner is
// expelled.
//
// None of this bears on safety, so transfers are not stored and end with their lighthouse.
class TransferScheduler {
 public:
  struct Outcome {
    bool changed = false;  // The members need new directives.
    std::vector<Removal> expelled;
    std::vector<Pause> pauses;
  };

  TransferScheduler(std::uint64_t term, Duration hold_timeout)
      : last_id_(term << 32U), hold_timeout_(hold_timeout) {}

  void on_undelivered(const TransferFailure& failure);
  // Call this for time in which no learner could have caught up.
  void restart_hold_timeouts(Time now) { excused_until_ = now; }
  // Ends the transfers that have failed, or have lost their learner or a donor.
  void review(const Peers& learners, const View& view, Time now);
  // Starts the transfers that are wanted, and holds the voters for learners that make no headway.
  void on_commit(const Peers& learners, const PeerTable& peers, const View& view,
                 const CommitId& state, Time now);
  // In an idle view no commit will come, so this starts transfers from the voters that stand still.
  void start_while_idle(const Peers& learners, const Peers& voters, const View& view,
                        const CommitId& state);

  // Returns the learners that can be admitted at `state`. Unless the job is waiting anyway, or is
  // held for it, a learner must also be warm, or it would delay its first step.
  Peers caught_up(const Peers& learners, const CommitId& state, bool job_waits) const;
  std::vector<StateTransfer> involving(const MemberId& member) const;
  bool holding() const { return holds_ > 0; }
  bool is_any_waiting() const { return is_any_waiting_; }
  Outcome take_outcome() { return std::exchange(outcome_, {}); }

 private:
  // What is known about one learner. Only the count of failures outlasts a transfer.
  struct Progress {
    std::optional<StateTransfer> transfer;
    std::uint64_t first_round = 0;
    std::uint32_t failures = 0;
    std::uint64_t least_lag = UINT64_MAX;  // The fewest rounds that it has been behind.
    std::optional<std::uint64_t> reached;  // Its round at the last commit.
    std::uint32_t moves_without_gain = 0;
    std::optional<Time> held_since;
    std::string error;  // A donor has reported this.
  };

  // The donors must all be about to reach the same point: just after a commit, or standing still.
  void start(const Peers& learners, const std::vector<MemberId>& donors, const JobConfig& config,
             const CommitId& state);
  bool is_falling_behind(const Peer& learner, Progress& progress, const CommitId& state) const;
  bool is_following(const Peer& learner) const;
  void end_transfer(const MemberId& learner, Progress& progress, Time now);
  void count_failure(Peer& learner, Progress& progress, const std::string& error);
  void expel(Peer& learner, Reason reason, const std::string& detail);

  std::uint64_t last_id_;
  Duration hold_timeout_;
  Time excused_until_;
  bool is_any_waiting_ = false;
  std::map<MemberId, Progress> progress_;
  // By replica, until it is admitted. An overflow restarts a learner whose next round has no entry
  // point, and its successor would do no better.
  std::map<std::uint32_t, std::uint32_t> overflows_;
  std::size_t holds_ = 0;  // The number of entries that have `held_since`.
  Outcome outcome_;
};

}  // namespace roost::quorum
