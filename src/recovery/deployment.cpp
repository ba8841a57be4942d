#include "recovery/deployment.hpp"

#include "base/error.hpp"

namespace roost::recovery {
namespace {

// Has one overload for each Change.
struct Applier {
  Deployment& job;
  const Settings& settings;

  void operator()(const change::AddHost& added) const {
    job.hosts[added.host] = {added.name, added.supervisor};
    if (added.supervisor != 0) add_supervisor(added.supervisor, {Role::host, added.host});
  }

  void operator()(const change::HostReady& ready) const {
    Host& host = job.hosts.at(ready.host);
    host.name = ready.name;
    host.ready = ready;
    // They were told again to stop before the host's supervisor was started.
    std::erase_if(job.stopped, [&](const auto& entry) { return entry.second == ready.host; });
  }

  void operator()(const change::DrainHost& drained) const {
    job.hosts.at(drained.host).drain = drained.why;
    if (!job.evacuated && hosts_with_notice() == job.hosts.size()) job.evacuated.emplace();
  }

  void operator()(const change::RemoveHost& removed) const {
    const Host& host = job.hosts.at(removed.host);
    ROOST_ASSERT(host.replicas.empty());
    if (job.evacuated && host.drain == Drain::notice) job.evacuated->push_back(removed.host);
    job.hosts.erase(removed.host);
    if (hosts_with_notice() == 0) job.evacuated.reset();
  }

  void operator()(const change::SetSlotAside& bad) const {
    job.hosts.at(bad.host).bad_slots.insert(bad.slot);
  }

  void operator()(const change::Begin& /*begin*/) const {
    job.has_begun = true;
    for (ReplicaId id = settings.replicas; id-- > 0;) {
      job.replicas[id] = {};
      job.queue.push_front(id);
    }
  }

  void operator()(const change::QueueReplica& added) const {
    job.replicas[added.replica] = {};
    job.queue.push_back(added.replica);
  }

  void operator()(const change::StartReplica& start) const {
    Replica& replica = job.replicas.at(start.replica);
    ROOST_ASSERT(!replica.supervisor);
    std::erase(job.queue, start.replica);
    replica.hosts = start.hosts;
    replica.slot = start.slot;
    replica.supervisor = start.supervisor;
    replica.last_fault = 0;
    for (const HostId& host : start.hosts) job.hosts.at(host).replicas.insert(start.replica);
    add_supervisor(start.supervisor, {Role::replica, start.hosts.at(0), start.replica});
  }

  void operator()(const change::VacateReplica& vacated) const {
    Replica& replica = job.replicas.at(vacated.replica);
    ROOST_ASSERT(!replica.supervisor);
    for (const HostId& host : replica.hosts) job.hosts.at(host).replicas.erase(vacated.replica);
    replica.hosts.clear();
    replica.last_gpu_fault.reset();
    if (vacated.outcome == Outcome::displaced) {
      job.queue.push_back(vacated.replica);
    } else {
      replica.outcome = vacated.outcome;
    }
  }

  void operator()(const change::CountFault& fault) const {
    Replica& replica = job.replicas.at(fault.replica);
    ++replica.restarts;
    replica.last_fault = fault.at;
    if (fault.suspects_gpu) replica.last_gpu_fault = fault.at;
    if (!fault.host) return;
    std::deque<double>& times = job.hosts.at(*fault.host).faults;
    if (times.size() == Deployment::faults_of_a_bad_host) times.pop_front();
    times.push_back(fault.at);
  }

  void operator()(const change::StartLighthouse& start) const {
    ROOST_ASSERT(!job.lighthouse);
    job.lighthouse = start.supervisor;
    add_supervisor(start.supervisor, {Role::lighthouse, start.host});
    // A detached job must not need its controller, so there the views stay on the host.
    const bool sees_run_folder = job.hosts.at(start.host).ready.value().sees_run_folder;
    if (settings.is_detached && !sees_run_folder) job.pinned = start.host;
  }

  void operator()(const change::ClaimViews& /*claim*/) const { job.has_views = true; }

  void operator()(const change::StopSupervisor& stop) const {
    const Supervisor supervisor = job.supervisors.at(stop.supervisor);
    job.supervisors.erase(stop.supervisor);
    if (supervisor.role == Role::lighthouse) job.lighthouse.reset();
    if (supervisor.replica) {
      Replica& replica = job.replicas.at(*supervisor.replica);
      replica.supervisor.reset();
      if (stop.trainer_is_dead) {
        replica.dead_incarnation = stop.supervisor + incarnations_per_supervisor - 1;
      }
    }
    if (!settings.is_detached) return;
    if (job.stopped.size() == Deployment::max_stopped) job.stopped.pop_front();
    job.stopped.emplace_back(stop.supervisor, supervisor.host);
  }

  void operator()(const change::WindDown& /*wind_down*/) const { job.is_winding_down = true; }

  void add_supervisor(SupervisorId id, Supervisor supervisor) const {
    ROOST_ASSERT(id > job.last_id);
    job.last_id = id;
    job.supervisors[id] = std::move(supervisor);
  }

  std::size_t hosts_with_notice() const {
    return static_cast<std::size_t>(std::ranges::count_if(
        job.hosts, [](const auto& entry) { return entry.second.drain == Drain::notice; }));
  }
};

}  // namespace

void Deployment::apply(const Change& change, const Settings& settings) {
  std::visit(Applier{*this, settings}, change);
}

bool Deployment::has_placed_replicas() const {
  return std::ranges::any_of(replicas,
                             [](const auto& entry) { return !entry.second.hosts.empty(); });
}

}  // namespace roost::recovery
