#pragma once

#include "supervisors.hpp"

namespace roost::sim::of_recovery {

// All of a job that outlasts a controller.
struct Job {
  Training training;
  std::map<SupervisorId, std::unique_ptr<Supervisor>> supervisors;  // Every one ever spawned.
  std::set<SupervisorId> told_to_stop;
  std::vector<recovery::Change> records;
  LighthouseProcess* listening = nullptr;
  std::optional<recovery::action::GiveUp> given_up;

  template <typename T>
  std::vector<T*> running() const {
    std::vector<T*> found;
    for (const auto& [number, supervisor] : supervisors) {
      auto* each = dynamic_cast<T*>(supervisor.get());
      if (each != nullptr && each->alive && each->has_started) found.push_back(each);
    }
    return found;
  }
};

// The driver of JobPolicy, with a scheduler that offers each host again once it answers.
class Controller : public Process {
 public:
  // Where in carrying out its next changes it dies.
  enum class Death : std::uint8_t { never, before_recording, before_sending };

  Controller(Cluster& cluster, Job& job, Machine& where);

  void start();
  void attach();
  void take_report(const Entry& entry);
  void on_failure(SupervisorId number);
  void on_session_lost(const Machine& host);
  void on_listening(SupervisorId from, LighthouseProcess& lighthouse);
  void on_evicted(SupervisorId from, const quorum::MemberId& member, Cause cause);
  void act();

  recovery::JobPolicy policy;
  Death death = Death::never;
  bool has_halted = false;

 private:
  void tick();
  void ping(SupervisorId number);
  void look_for_hosts();
  void carry_out(const recovery::Action& next);
  void start_replica(const recovery::change::StartReplica& start);
  void start_lighthouse(const recovery::change::StartLighthouse& start);
  void spawn(std::unique_ptr<Supervisor> supervisor);
  void stop(SupervisorId number);
  void introduce();
  void on_retired(const recovery::action::LogRetirement& retired);
  Machine& host(const recovery::HostId& name) const;
  bool is_current(SupervisorId number) const {
    return policy.deployment().supervisors.contains(number);
  }
  std::map<ReplicaId, ReplicaSupervisor*> replicas() const;
  LighthouseSupervisor* lighthouse() const;

  template <typename T>
  void call(SupervisorId number, const std::function<void(T&)>& action) {
    T& supervisor = dynamic_cast<T&>(*job_.supervisors.at(number));
    cluster_.send(*this, supervisor, [&supervisor, action] { action(supervisor); });
  }

  Cluster& cluster_;
  Job& job_;
  std::vector<SupervisorId> unstarted_;
  std::map<SupervisorId, double> stamps_;
  std::set<SupervisorId> pinged_;  // And not yet answered.
  std::set<SupervisorId> answered_;
  std::set<SupervisorId> failed_;
  std::uint64_t round_of_pings_ = 0;
  std::set<recovery::HostId> in_use_;
  std::map<recovery::HostId, Time> not_before_;
};

}  // namespace roost::sim::of_recovery
