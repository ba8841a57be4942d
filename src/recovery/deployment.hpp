#pragma once

#include <deque>
#include <map>
#include <set>
#include <variant>
#include <vector>

#include "recovery/types.hpp"

namespace roost::recovery {

// Why a host takes no more replicas, and those that it has are leaving.
enum class Drain : std::uint8_t { notice, set_aside };

// The events that change a Deployment. A detached job records them, and its next controller applies
// them again. Many are also actions of JobPolicy, and their comments say what the driver does.
namespace change {

// Start a supervisor on the host, unless the id is 0, which stands for the controller's machine.
struct AddHost {
  HostId host;
  std::string name;
  SupervisorId supervisor = 0;
};

struct HostReady {
  HostId host;
  std::string name;
  std::string ip;
  bool is_on_loopback = false;
  bool sees_run_folder = true;
  std::uint32_t gpus = 0;
  bool operator==(const HostReady&) const = default;
};

// Log it.
struct DrainHost {
  HostId host;
  Drain why = Drain::notice;
};

struct RemoveHost {
  HostId host;
};

// No replica gets these GPUs again.
struct SetSlotAside {
  HostId host;
  std::uint32_t slot = 0;
};

// All of the first hosts are ready, and the job's replicas are queued.
struct Begin {};

struct QueueReplica {
  ReplicaId replica = 0;
};

// Start a supervisor for the replica on the first of the hosts.
struct StartReplica {
  SupervisorId supervisor = 0;
  ReplicaId replica = 0;
  std::vector<HostId> hosts;
  std::uint32_t slot = 0;
  std::uint32_t restarts = 0;
};

// The replica gives up its hosts. If it is displaced, it is queued for others.
struct VacateReplica {
  ReplicaId replica = 0;
  Outcome outcome = Outcome::displaced;
};

struct CountFault {
  ReplicaId replica = 0;
  double at = 0;               // In Unix seconds, by the clock of the replica's host.
  std::optional<HostId> host;  // That may be to blame.
  bool suspects_gpu = false;
};

// Start a supervisor for the lighthouse, and tell it of dead_incarnations().
struct StartLighthouse {
  SupervisorId supervisor = 0;
  HostId host;
};

// A lighthouse has written to the view store.
struct ClaimViews {};

// Stop it, and with it all that it has started.
struct StopSupervisor {
  SupervisorId supervisor = 0;
  bool trainer_is_dead = false;
  bool has_cleanup = false;  // It is on a host that still answers, and has files to remove there.
};

// No replica is started from here on.
struct WindDown {};

}  // namespace change

using Change =
    std::variant<change::AddHost, change::HostReady, change::DrainHost, change::RemoveHost,
                 change::SetSlotAside, change::Begin, change::QueueReplica, change::StartReplica,
                 change::VacateReplica, change::CountFault, change::StartLighthouse,
                 change::ClaimViews, change::StopSupervisor, change::WindDown>;

struct Host {
  std::string name;
  SupervisorId supervisor = 0;  // Since ids rise, this also gives the order of the hosts.
  std::optional<change::HostReady> ready;
  std::optional<Drain> drain;
  std::set<ReplicaId> replicas;
  std::set<std::uint32_t> bad_slots;
  std::deque<double> faults;  // The times of the last few.
  bool operator==(const Host&) const = default;
};

struct Replica {
  std::vector<HostId> hosts;  // Empty while it is queued, and once it has retired.
  // No two replicas of a host have the same slot. It decides which GPUs they get.
  std::uint32_t slot = 0;
  std::optional<SupervisorId> supervisor;  // It keeps its hosts while that is being restarted.
  std::optional<Outcome> outcome;          // Once it has retired.
  std::uint32_t restarts = 0;
  std::uint64_t dead_incarnation = 0;    // This one and all before it.
  double last_fault = 0;                 // Under its present supervisor.
  std::optional<double> last_gpu_fault;  // In its present slot.
  bool operator==(const Replica&) const = default;
};

struct Supervisor {
  Role role = Role::host;
  HostId host;
  std::optional<ReplicaId> replica;
  bool operator==(const Supervisor&) const = default;
};

// What runs where. It is all that must outlast a controller, and only apply() changes it.
struct Deployment {
  static constexpr std::size_t faults_of_a_bad_host = 3;
  static constexpr std::size_t max_stopped = 4096;

  void apply(const Change& change, const Settings& settings);
  bool has_placed_replicas() const;
  bool operator==(const Deployment&) const = default;

  std::map<HostId, Host> hosts;
  std::map<ReplicaId, Replica> replicas;
  std::deque<ReplicaId> queue;  // Those that wait for hosts.
  std::map<SupervisorId, Supervisor> supervisors;
  std::optional<SupervisorId> lighthouse;
  SupervisorId last_id = 0;

  // In a detached job, supervisors that were told to stop. The order may have been lost with their
  // host or with the controller, and then they still run.
  std::deque<std::pair<SupervisorId, HostId>> stopped;
  // This host has the only view store, so the lighthouse cannot move.
  std::optional<HostId> pinned;
  // While all hosts have notice: those that are gone by now.
  std::optional<std::vector<HostId>> evacuated;

  bool has_begun = false;
  bool has_views = false;
  bool is_winding_down = false;
};

}  // namespace roost::recovery
