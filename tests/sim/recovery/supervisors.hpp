#pragma once

// The drivers of ReplicaPolicy and LighthousePolicy. They do what python/roost/_launch/supervisors/
// does, on simulated processes.

#include "recovery/job_policy.hpp"
#include "recovery/lighthouse_policy.hpp"
#include "recovery/replica_policy.hpp"
#include "training.hpp"

namespace roost::sim::of_recovery {

class Controller;
class ReplicaSupervisor;

// A supervisor's report, as the calls that it leads to in the controller.
struct Entry {
  double stamp = 0;
  SupervisorId sender = 0;
  std::function<void(Controller&)> tell;
};

// This class itself is the supervisor of a host.
class Supervisor : public Process {
 public:
  Supervisor(Cluster& cluster, Machine& where, SupervisorId own, Controller& controller)
      : Process(where), number(own), cluster_(cluster), controller_(&controller) {}
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  virtual ~Supervisor() = default;

  void start();
  void attach(Controller& controller);
  void ping() { ticks_alone_ = 0; }
  // What it has started goes with it.
  virtual void kill() { alive = false; }
  // It ends, and its controller is told.
  void crash();

  SupervisorId number;
  bool has_started = false;
  std::vector<Entry> journal;

 protected:
  virtual void tick();
  virtual void act();
  void report(std::function<void(Controller&)> tell);

  Cluster& cluster_;
  std::uint64_t ticks_alone_ = 0;

 private:
  Controller* controller_;
  double stamp_ = 0;
  bool has_reported_ready_ = false;
  bool has_reported_notice_ = false;
};

class LighthouseSupervisor : public Supervisor {
 public:
  LighthouseSupervisor(Cluster& cluster, Training& training, Machine& where, SupervisorId own,
                       Controller& controller, std::map<ReplicaId, std::uint64_t> dead);

  void kill() override;
  void meet(std::map<ReplicaId, ReplicaSupervisor*> replicas);
  void on_death(ReplicaId replica, std::uint64_t incarnation);
  void on_progress() { policy_.on_progress(); }
  void crash_lighthouse();

  LighthouseProcess* lighthouse = nullptr;

 protected:
  void tick() override;
  void act() override;

 private:
  void start_lighthouse();
  void announce();

  Training& training_;
  recovery::LighthousePolicy policy_;
  std::deque<LighthouseProcess> lighthouses_;
  LighthouseProcess* listening_ = nullptr;
  std::map<ReplicaId, std::uint64_t> dead_;
  std::map<ReplicaId, ReplicaSupervisor*> replicas_;
  bool was_isolated_ = false;
};

class ReplicaSupervisor : public Supervisor {
 public:
  ReplicaSupervisor(Cluster& cluster, Training& training, std::vector<Machine*> machines,
                    const recovery::change::StartReplica& start, Controller& controller);

  void kill() override;
  void follow(recovery::Order order);
  void find_lighthouse(LighthouseProcess* lighthouse);
  void on_evicted(std::uint64_t incarnation, Cause cause);
  void fail_trainer(Cause cause, bool of_gpu = false);

  ReplicaId replica;
  std::vector<Machine*> hosts;
  LighthouseSupervisor* lighthouse_supervisor = nullptr;
  Trainer* trainer = nullptr;

 protected:
  void tick() override;
  void act() override;

 private:
  void carry_out(const recovery::ReplicaPolicy::Action& action);
  void start_trainer(std::uint64_t incarnation);
  void on_leaving(std::uint64_t step, bool writes);
  void let_go(bool must_write);
  void report_fault(Cause cause, bool of_gpu);

  Training& training_;
  std::uint32_t slot_;
  recovery::ReplicaPolicy policy_;
  std::deque<Trainer> trainers_;
  LighthouseProcess* lighthouse_ = nullptr;
  std::uint32_t starts_in_a_row_ = 0;
  bool is_waiting_to_leave_ = false;
};

}  // namespace roost::sim::of_recovery
