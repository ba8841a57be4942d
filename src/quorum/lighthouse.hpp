#pragma once

#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "quorum/lighthouse/transfer_scheduler.hpp"

namespace roost::quorum {

struct LighthouseSettings {
  std::uint32_t min_replicas = 1;
  // The job begins with this many, or with those who came within `start_timeout` of the first.
  std::uint32_t start_replicas = 1;
  Duration start_timeout = std::chrono::minutes(1);
  Duration silence_timeout = std::chrono::seconds(5);
  // From when one member has computed its shares.
  Duration hang_timeout = std::chrono::minutes(5);
  // For the last holders of the state to be heard from again, before it counts as lost.
  Duration holder_timeout = std::chrono::minutes(5);
  // More for when most voters fall silent together. It may be the lighthouse that is cut off, and
  // then a successor should come before the others have lost their state.
  Duration isolation_timeout{};
  // For a job that has too few replicas, or none that could bootstrap it again.
  Duration stall_timeout = std::chrono::minutes(10);

  Duration heartbeat() const;
};

// Decides who is in the job, and each commit. No I/O, no clock and no locking; the reasoning is in
// docs/architecture.md.
class Lighthouse {
 public:
  struct Effects {
    // Compare-and-swap this against the last record read or written, then call on_stored().
    std::optional<ViewRecord> store;
    std::vector<std::pair<MemberId, Directive>> directives;
    std::vector<Removal> removals;  // May repeat those that a predecessor gave.
    std::vector<Pause> pauses;
    std::optional<Reason> ending;
  };

  // Succeeds whoever wrote `stored`. Its first effect is to store its claim.
  Lighthouse(LighthouseSettings settings, ViewRecord stored, Time now);

  void on_report(Report report, Time now);
  void on_disconnect(const MemberId& member);
  void on_death(const MemberId& member, Time now);
  void on_stored(bool swapped, Time now);
  // A lighthouse of this term is known to exist.
  void on_term(std::uint64_t term);
  void tick(Time now);  // Once per heartbeat.

  // Decisions are made here, so that one pass over the members serves a batch of reports.
  Effects take_effects(Time now);

  std::uint64_t term() const { return term_; }
  // Another lighthouse has taken over, and this one does nothing more.
  bool deposed() const { return phase_ == Phase::deposed; }
  // Most voters are silent, so it may be this lighthouse that is cut off.
  bool may_be_isolated() const { return isolated_since_.has_value(); }

 private:
  using Peers = TransferScheduler::Peers;
  enum class Phase : std::uint8_t { claiming, recovering, leading, deposed };

  // The voters of the current view, sorted by whether they can go on.
  struct Liveness {
    Peers present;
    std::vector<Removal> absent;

    void remove(const Peer* peer, Reason reason, std::string detail = {});
  };

  // lighthouse_decisions.cpp
  void decide(Time now);
  Liveness check_liveness(Time now);
  bool waits_out_isolation(const Liveness& liveness, Time now);
  std::optional<CommitId> recover(const Liveness& liveness);
  std::optional<CommitId> tally(Liveness& liveness);
  void decide_bootstrap(const Liveness& liveness, const Peers& learners, const Peers& ready,
                        Time now);
  void decide_without_holder(const Liveness& liveness, const CommitId& base, Time now);
  void watch_pause(const Liveness& liveness, const CommitId& base, Time now);
  bool is_finished(const Liveness& liveness, const CommitId& base);
  void bootstrap(Time now);
  View next_view(const Liveness& liveness, const Peers& joiners, const CommitId& base);

  // lighthouse_evictions.cpp
  bool is_ready(const Peer& peer, const CommitId& base) const;
  bool retry_due(Liveness& liveness, const CommitId& base, Time now);
  void assign_blame(const Liveness& liveness);
  void remove_most_blamed(Liveness& liveness);
  bool remove_minority(Liveness& liveness);

  // lighthouse.cpp
  Peers learners(Time now);
  void start_transfers_while_idle(const Liveness& liveness, const Peers& learners);
  void propose(View view);
  void begin_round(const CommitId& state, Time now);
  void end(Reason reason);
  void direct(const MemberId& member, std::optional<JobStatus> status,
              std::optional<Dismissal> dismissal);
  void direct(const Peer& peer);
  void direct_all();
  void mark_predecessors_dead(const Peer& newcomer);
  void report_silent_learners(Time now);
  std::optional<Dismissal> dismissal_of_non_voter(const Peer& peer) const;

  LighthouseSettings settings_;
  std::uint64_t term_;
  Phase phase_ = Phase::claiming;
  PeerTable peers_;
  TransferScheduler transfers_;
  Effects effects_;
  std::uint64_t directives_sent_ = 0;
  Time last_tick_;

  std::shared_ptr<const View> view_;
  std::optional<View> proposed_;  // Being stored. Nothing is decided meanwhile.
  CommitId committed_;

  bool must_decide_ = true;
  std::size_t votes_ = 0;                    // A count that says when to call tally().
  std::uint32_t retries_ = 0;                // Since the last commit.
  std::map<MemberId, std::uint32_t> blame_;  // For those retries.
  std::optional<Time>
      bootstrap_since_;  // The first joiner came, and later the bootstrap source's view.
  std::optional<Time> ready_since_;
  std::optional<Time> trouble_since_;
  std::optional<Time> holders_missing_since_;
  std::optional<Time> stalled_since_;
  std::optional<Time> isolated_since_;
};

// Whether `condition` has been true for longer than `limit`. `since` keeps the time between calls.
bool has_waited(std::optional<Time>& since, bool condition, Duration limit, Time now);

}  // namespace roost::quorum
