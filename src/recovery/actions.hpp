#pragma once

// What JobPolicy asks of its driver, beside the changes in deployment.hpp.

#include "recovery/deployment.hpp"

namespace roost::recovery {

// What a replica's supervisor can be told. Each is a method of ReplicaPolicy, or of the handover.
enum class Order : std::uint8_t {
  leave,
  leave_host,
  leave_gpus,
  halt,
  job_finished,
  go_without_checkpoint,
  write_checkpoint_and_go,
};

namespace action {

struct OrderReplica {
  SupervisorId supervisor = 0;
  Order order = Order::leave;
};

// Tell the lighthouse's supervisor that this incarnation and all before it are dead.
struct ReportDeath {
  SupervisorId lighthouse = 0;
  ReplicaId replica = 0;
  std::uint64_t incarnation = 0;
};

// Tell the lighthouse's supervisor that a step has been committed since the last restart.
struct ReportProgress {
  SupervisorId lighthouse = 0;
};

// Have a spare start the trainers' template, so that it takes a replica within a second.
struct WarmUp {
  SupervisorId supervisor = 0;
};

// Repeat a StopSupervisor, which may not have arrived.
struct StopAgain {
  SupervisorId supervisor = 0;
};

// Ask every host's supervisor for a sign of life now, and forget the questions that are open.
struct PingHosts {};

// Give the host back to the scheduler, and ask for another. With `avoid`, it must be elsewhere.
struct ReplaceHost {
  HostId host;
  bool avoid = false;
};

// Every host had notice, and the job has left them. Ask the scheduler for a new allocation.
struct RenewHosts {
  std::vector<HostId> hosts;
};

// The next four are for the event log.
struct LogFault {
  Role role = Role::host;
  std::optional<ReplicaId> replica;
  Cause cause = Cause::crash;
  std::string detail;
  std::string host_name;
};

struct LogPlacement {
  ReplicaId replica = 0;
  std::vector<std::string> host_names;
};

struct LogRetirement {
  ReplicaId replica = 0;
  Outcome outcome = Outcome::left;
};

struct LogBadGpu {
  ReplicaId replica = 0;
  std::string host_name;
  std::string gpu;
};

// The job cannot go on. The controller ends it, if possible after a checkpoint.
struct GiveUp {
  std::string reason;
  bool can_checkpoint = false;
};

// No host of a detached job answers, so it may be the controller that is cut off. It leaves the
// job alone.
struct LoseTouch {};

// Answers halt(): no trainer is writing a checkpoint any more.
struct Halted {};

}  // namespace action

using Action =
    std::variant<change::AddHost, change::HostReady, change::DrainHost, change::StartReplica,
                 change::StartLighthouse, change::StopSupervisor, action::OrderReplica,
                 action::ReportDeath, action::ReportProgress, action::WarmUp, action::StopAgain,
                 action::PingHosts, action::ReplaceHost, action::RenewHosts, action::LogFault,
                 action::LogPlacement, action::LogRetirement, action::LogBadGpu, action::GiveUp,
                 action::LoseTouch, action::Halted>;

struct Effects {
  // A detached job records these before any supervisor that the actions start begins to work.
  std::vector<Change> changes;
  std::vector<Action> actions;
};

}  // namespace roost::recovery
