#pragma once

#include <map>
#include <set>
#include <vector>

#include "recovery/actions.hpp"
#include "recovery/failure_detector.hpp"
#include "recovery/handover.hpp"
#include "recovery/placement.hpp"

namespace roost::recovery {

// Decides what runs where, as hosts come and go. A trainer that fails is restarted in place by its
// ReplicaPolicy. Where that does not help, this takes the first of these that works: it moves the
// replica to other GPUs or another host, asks the scheduler for a host, lets the others train on
// without the replica, or gives the job up.
//
// A new reason to move a replica is an event that ends in drain() or in an Order. Whatever must
// outlast the controller is a Change; all other members here begin afresh with each controller.
class JobPolicy {
 public:
  struct TrainerFault {
    Cause cause = Cause::crash;
    std::optional<std::uint32_t> rank;
    std::optional<std::string> gpu;  // That may be to blame.
    double at = 0;                   // In Unix seconds. It rises with each of a supervisor's.
  };

  // Ids begin above `first_id`, which must pass those of every earlier controller, recorded or not.
  JobPolicy(const Settings& settings, SupervisorId first_id);
  JobPolicy(const JobPolicy&) = delete;
  JobPolicy& operator=(const JobPolicy&) = delete;
  ~JobPolicy() = default;

  // A controller that attaches restores each recorded change, passes on the reports that the
  // supervisors have kept meanwhile, and then says which of them it could not reach.
  void restore(const Change& change);
  void on_attached(const std::vector<Loss>& gone);

  // From the scheduler.
  bool add_host(const HostId& id, std::string name);  // False if it is of no use.
  void add_own_machine(const change::HostReady& ready);
  void on_host_gone(const HostId& id, const std::string& detail);

  // From the user.
  void add_replica(ReplicaId id);
  void wind_down();
  // Stops the trainers where they are. The action Halted follows.
  void halt();
  // The driver is about to stop all supervisors.
  void finish();
  // A drill is about to strike, so the replica's next fault is not its host's.
  void expect_fault(ReplicaId id) { drilled_.insert(id); }

  // The driver asks each supervisor for a sign of life at each tick.
  void on_answer(SupervisorId from) { failures_.on_answer(from); }
  void on_failure(Loss loss) { failures_.on_failure(std::move(loss)); }
  void tick();

  // Reports. Those of a supervisor that has been replaced are ignored.
  void on_host_ready(SupervisorId from, const change::HostReady& ready);
  void on_notice(SupervisorId from);
  // A host cannot be made ready, or the lighthouse cannot be kept running on it.
  void on_unfit(SupervisorId from, const std::string& reason);
  void on_listening(SupervisorId from);
  // The lighthouse hears fewer than half of the replicas.
  void on_isolated(SupervisorId from);
  void on_trainer_started(SupervisorId from);
  void on_trainer_fault(SupervisorId from, const TrainerFault& fault);
  void on_leaving(SupervisorId from, std::uint64_t step, bool writes);
  void on_writing(SupervisorId from);
  void on_retired(SupervisorId from, Outcome outcome);

  // These are true whoever reports them.
  void on_committed(ReplicaId id, std::uint64_t step, bool is_voter, bool has_contributed);
  void on_checkpoint(std::uint64_t step) { handover_.on_checkpoint(step); }
  void on_resumed(std::uint64_t step) { handover_.on_resumed(step); }

  // Most decisions are made here, so that one pass serves a batch of events.
  Effects take_effects(Time now);

  const Deployment& deployment() const { return job_; }
  // It recovers from nothing any more.
  bool is_over() const { return is_over_; }
  // Whether a replica that is about to resume should wait for another's checkpoint.
  bool is_another_leaving(ReplicaId id) const;

 private:
  // A replica, or without a value the lighthouse.
  using Workload = std::optional<ReplicaId>;

  struct Restarts {
    actor::RestartBudget budget = fresh_budget();  // For its supervisor.
    Time due = Time::min();
    std::uint32_t hosts_in_vain = 0;  // Where it has used up its restarts without any progress.
  };

  // Failures.
  void on_loss(const Loss& loss, Time now);
  void give_up_on_host(Workload workload, const HostId& id, const std::string& reason);
  void lose_host(HostId id, Cause cause, const std::string& detail);
  void on_gpu_fault(ReplicaId id, const HostId& host, const std::string& gpu);
  void retire(ReplicaId id, Outcome outcome);
  void retire_failing_replicas();
  bool may_blame_hosts_of(ReplicaId id);
  void drain(const HostId& id, Drain why);
  void move_lighthouse(const char* why);
  void give_up(std::string reason);

  // Decisions.
  void decide(Time now);
  bool begin(Time now);
  void place_lighthouse(Time now);
  std::optional<HostId> best_host_for_lighthouse() const;
  void release_drained_hosts();
  void release(const HostId& id, bool is_lost, bool avoid);
  void restart_supervisors(Time now);
  void place_replicas(const std::vector<HostId>& candidates, bool is_news);
  void warm_spares();

  // Steps that several of the above share.
  template <typename T>
  void commit(T change);
  void stop_lighthouse();
  void stop_replica(ReplicaId id, bool trainer_is_dead);
  void order(ReplicaId id, Order order);
  void order_all(Order order);
  void stop_again(const std::optional<HostId>& host);
  SupervisorId next_id() const;
  const Supervisor* find(SupervisorId id) const;
  std::optional<ReplicaId> replica_of(SupervisorId id) const;
  std::optional<HostId> lighthouse_host() const;
  std::uint64_t silence_of(const HostId& id) const;
  bool has_drained_long_enough(const HostId& id) const;

  Settings settings_;
  SupervisorId first_id_;
  Deployment job_;
  Placement placement_{job_, settings_};
  FailureDetector failures_{job_, settings_};
  Handover handover_;
  Effects effects_;

  std::uint64_t ticks_ = 0;
  std::map<Workload, Restarts> restarts_;
  std::map<HostId, std::uint64_t> draining_since_;  // A tick.
  // Trainers that are being stopped, with the last tick at which each may have been writing.
  std::map<ReplicaId, std::uint64_t> writing_;
  std::set<HostId> warm_;
  std::set<HostId> isolated_;  // A lighthouse there did not hear the other hosts.
  std::set<ReplicaId> drilled_;
  std::set<SupervisorId> failing_;  // Their replicas have used up their restarts.

  bool must_decide_ = false;
  bool is_catching_up_ = false;
  bool has_fled_isolation_ = false;
  bool is_lighthouse_new_ = false;
  bool is_halting_ = false;
  bool is_over_ = false;
};

}  // namespace roost::recovery
