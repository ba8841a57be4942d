#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "quorum/lighthouse/peer_table.hpp"

namespace roost::quorum {

// The others stood still for a learner.
struct Pause {
  MemberId learner;
  Duration duration{};
};

// The lighthouse's plan for the members without a vote: who learns from whom, who has caught up,
// and when the others must wait. None of it bears on safety. No I/O, no clock and no locking.
class TransferScheduler {
 public:
  using Peers = std::vector<Peer*>;  // Like donors, in the order of their ids.

  struct Outcome {
    bool changed = false;  // The members need new orders.
    std::vector<Removal> expelled;
    std::vector<Pause> pauses;
  };

  TransferScheduler(std::uint64_t term, Duration hold_timeout)
      : last_id_(term << 32U), hold_timeout_(hold_timeout) {}

  void on_undelivered(const TransferFailure& failure);
  // For time in which no learner could have caught up.
  void restart_hold_timeouts(Time now) { excused_until_ = now; }
  // Ends the state transfers that have failed, or have lost their learner or a donor.
  void review(const Peers& learners, const View& view, Time now);
  // The donors must all be about to reach the same point: just after a commit, or standing still.
  void begin(const Peers& learners, const std::vector<MemberId>& donors, const JobConfig& config,
             const CommitId& state);
  void on_commit(const Peers& learners, const CommitId& state, const JobConfig& config, Time now);

  // Those who hold `state`. Unless the job is waiting, a cold one would hold up its first step.
  Peers caught_up(const Peers& learners, const CommitId& state, bool job_waits) const;
  std::vector<StateTransfer> involving(const MemberId& member) const;
  bool holding() const { return holds_ > 0; }
  bool is_any_waiting() const { return is_any_waiting_; }
  Outcome take_outcome() { return std::exchange(outcome_, {}); }

 private:
  struct Progress {
    std::optional<StateTransfer> transfer;
    std::uint64_t first_round = 0;
    std::uint32_t failures = 0;
    std::uint32_t overflows = 0;  // Like the failures, over all its state transfers.
    std::uint64_t least_lag = UINT64_MAX;
    std::optional<std::uint64_t> reached;
    std::uint32_t moves_without_gain = 0;
    std::optional<Time> held_since;
    std::string error;  // As a donor has reported it.
  };

  bool is_following(const Peer& learner) const;
  void end_transfer(const MemberId& learner, Progress& progress, Time now);
  void count_failure(Peer& learner, Progress& progress, const std::string& error);
  void expel(Peer& learner, Reason reason, const std::string& detail);

  std::uint64_t last_id_;
  Duration hold_timeout_;
  Time excused_until_;
  bool is_any_waiting_ = false;
  std::map<MemberId, Progress> progress_;
  std::size_t holds_ = 0;  // Courses with `held_since`.
  Outcome outcome_;
};

}  // namespace roost::quorum
