#include "controller.hpp"

#include "base/overloaded.hpp"

namespace roost::sim::of_recovery {

namespace action = recovery::action;
namespace change = recovery::change;

Controller::Controller(Cluster& cluster, Job& job, Machine& where)
    : Process(where),
      policy(cluster.settings, static_cast<SupervisorId>(cluster.unix_time() * 1e9)),
      cluster_(cluster),
      job_(job) {}

void Controller::start() {
  cluster_.every(*this, cluster_.settings.tick, [this] { tick(); });
  cluster_.every(*this, 1s, [this] { look_for_hosts(); });
  look_for_hosts();
}

void Controller::attach() {
  cluster_.note("a controller attached");
  for (const recovery::Change& record : job_.records) policy.restore(record);
  std::vector<recovery::Loss> gone;
  for (const auto& [number, each] : policy.deployment().supervisors) {
    Supervisor& supervisor = *job_.supervisors.at(number);
    in_use_.insert(each.host);
    if (supervisor.alive && Cluster::reaches(*machine, *supervisor.machine)) {
      supervisor.attach(*this);
    } else {
      gone.push_back({number, Cause::crash, "it is gone"});
    }
  }
  std::vector<Entry> entries;
  for (const auto& [number, supervisor] : job_.supervisors) {
    const Machine& where = *supervisor->machine;
    if (!where.sees_run_folder && !Cluster::reaches(*machine, where)) continue;
    entries.insert(entries.end(), supervisor->journal.begin(), supervisor->journal.end());
  }
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::pair(entry.stamp, entry.sender); });
  for (const Entry& entry : entries) take_report(entry);
  policy.on_attached(gone);
  act();
  introduce();
  start();
}

void Controller::take_report(const Entry& entry) {
  if (entry.stamp <= stamps_[entry.sender]) return;
  stamps_[entry.sender] = entry.stamp;
  entry.tell(*this);
  act();
}

void Controller::on_failure(SupervisorId number) {
  failed_.insert(number);
  policy.on_failure({number, Cause::crash, "it has died"});
  act();
}

// Its supervisors fail in any order.
void Controller::on_session_lost(const Machine& host) {
  for (const auto& [number, each] : policy.deployment().supervisors) {
    if (each.host != host.name) continue;
    cluster_.scheduler.on(*this, cluster_.dice.up_to(5ms),
                          [this, number = number] { on_failure(number); });
  }
}

void Controller::on_listening(SupervisorId from, LighthouseProcess& lighthouse) {
  if (!is_current(from)) return;
  policy.on_listening(from);
  if (job_.listening == nullptr || lighthouse.term() > job_.listening->term()) {
    job_.listening = &lighthouse;
  }
  introduce();
}

void Controller::on_evicted(SupervisorId from, const quorum::MemberId& member, Cause cause) {
  const auto all = replicas();
  if (!is_current(from) || !all.contains(member.replica)) return;
  call<ReplicaSupervisor>(all.at(member.replica)->number, [member, cause](ReplicaSupervisor& to) {
    to.on_evicted(member.incarnation, cause);
  });
}

void Controller::tick() {
  for (const auto& [number, each] : policy.deployment().supervisors) {
    if (failed_.contains(number)) policy.on_failure({number, Cause::crash, "it has died"});
    if (answered_.erase(number) > 0 && !failed_.contains(number)) policy.on_answer(number);
    if (!pinged_.contains(number)) ping(number);
    // The log has these by now.
    std::erase_if(job_.supervisors.at(number)->journal, [&, number = number](const Entry& entry) {
      return entry.stamp < stamps_[number] - 5;
    });
  }
  policy.tick();
  act();
}

void Controller::ping(SupervisorId number) {
  Supervisor& to = *job_.supervisors.at(number);
  pinged_.insert(number);
  cluster_.send(*machine, *to.machine, [this, &to, round = round_of_pings_] {
    to.ping();
    cluster_.send(*to.machine, *machine, [this, number = to.number, has_died = !to.alive, round] {
      pinged_.erase(number);
      if (has_died || round == round_of_pings_) (has_died ? failed_ : answered_).insert(number);
    });
  });
}

void Controller::look_for_hosts() {
  for (Machine& each : cluster_.hosts) {
    const bool is_usable = Cluster::reaches(*machine, each) && !each.has_notice;
    if (is_usable && cluster_.now() >= not_before_[each.name] && in_use_.insert(each.name).second) {
      policy.add_host(each.name, each.name);
    }
  }
  act();
}

void Controller::act() {
  if (!alive) return;
  const recovery::Effects effects = policy.take_effects(cluster_.now());
  const Death dies = effects.changes.empty() || job_.records.empty() ? Death::never : death;
  for (const recovery::Action& each : effects.actions) carry_out(each);
  if (dies != Death::before_recording) {
    job_.records.insert(job_.records.end(), effects.changes.begin(), effects.changes.end());
  }
  if (dies != Death::never) {
    cluster_.note("a controller died amid its changes");
    alive = false;
    if (dies == Death::before_sending) ++machine->session;
    return;
  }
  if (unstarted_.empty()) return;
  for (const SupervisorId number : std::exchange(unstarted_, {}))
    call<Supervisor>(number, &Supervisor::start);
  introduce();
}

void Controller::carry_out(const recovery::Action& next) {
  const auto add_host = [&](const change::AddHost& added) {
    cluster_.note(policy.deployment().has_begun ? "a host came late" : "host added", added.host);
    spawn(std::make_unique<Supervisor>(cluster_, host(added.host), added.supervisor, *this));
  };
  const auto drain = [&](const change::DrainHost& drained) {
    cluster_.note(
        drained.why == recovery::Drain::notice ? "a host had notice" : "a host was set aside",
        drained.host);
  };
  const auto order = [&](const action::OrderReplica& given) {
    call<ReplicaSupervisor>(given.supervisor, [given](auto& to) { to.follow(given.order); });
  };
  const auto report_death = [&](const action::ReportDeath& dead) {
    call<LighthouseSupervisor>(dead.lighthouse,
                               [dead](auto& to) { to.on_death(dead.replica, dead.incarnation); });
  };
  const auto report_progress = [&](const action::ReportProgress& progress) {
    call<LighthouseSupervisor>(progress.lighthouse, &LighthouseSupervisor::on_progress);
  };
  const auto ping_hosts = [&](const action::PingHosts& /*action*/) {
    ++round_of_pings_;
    answered_.clear();
  };
  const auto replace = [&](const action::ReplaceHost& replaced) {
    cluster_.note("host released", replaced.host);
    in_use_.erase(replaced.host);
    if (replaced.avoid) not_before_[replaced.host] = cluster_.now() + 8s;
  };
  const auto renew = [&](const action::RenewHosts& renewed) {
    cluster_.note("all hosts left on notice");
    for (const recovery::HostId& name : renewed.hosts) in_use_.erase(name);
  };
  const auto log_fault = [&](const action::LogFault& fault) {
    const bool has_moved = fault.role == recovery::Role::lighthouse && fault.cause == Cause::silent;
    cluster_.note(has_moved ? "moved the lighthouse: " + fault.detail : "fault logged",
                  text("on {}: {}", fault.host_name, fault.detail));
  };
  const auto lose_touch = [&](const action::LoseTouch& /*action*/) {
    cluster_.note("a controller lost touch");
    alive = false;
  };
  std::visit(Overloaded{add_host, drain, order, report_death, report_progress, ping_hosts, replace,
                        renew, log_fault, lose_touch,
                        [&](const change::StartReplica& each) { start_replica(each); },
                        [&](const change::StartLighthouse& each) { start_lighthouse(each); },
                        [&](const change::StopSupervisor& each) { stop(each.supervisor); },
                        [&](const action::StopAgain& each) { stop(each.supervisor); },
                        [&](const action::LogRetirement& each) { on_retired(each); },
                        [&](const action::LogBadGpu&) { cluster_.note("a GPU was set aside"); },
                        [&](const action::GiveUp& each) { job_.given_up = each; },
                        [&](const action::Halted&) { has_halted = true; }, [](const auto&) {}},
             next);
}

void Controller::start_replica(const change::StartReplica& start) {
  cluster_.note("replica placed", text("({}) on {}", start.replica, start.hosts[0]));
  for (const ReplicaSupervisor* other : job_.running<ReplicaSupervisor>()) {
    if (other->replica == start.replica && !job_.told_to_stop.contains(other->number)) {
      throw Violation(text("replica {} was started while it ran", start.replica));
    }
  }
  const recovery::Deployment& deployment = policy.deployment();
  std::vector<Machine*> machines;
  for (const recovery::HostId& name : start.hosts) {
    machines.push_back(&host(name));
    const recovery::Host& chosen = deployment.hosts.at(name);
    std::set<std::uint32_t> slots;
    for (const ReplicaId number : chosen.replicas)
      slots.insert(deployment.replicas.at(number).slot);
    const std::size_t room = cluster_.settings.replicas_per_host + chosen.bad_slots.size();
    if (chosen.drain || slots.size() < chosen.replicas.size() || slots.size() > room) {
      throw Violation(text("replica {} was put on {}, which has no room", start.replica, name));
    }
  }
  spawn(std::make_unique<ReplicaSupervisor>(cluster_, job_.training, machines, start, *this));
}

void Controller::start_lighthouse(const change::StartLighthouse& start) {
  std::map<ReplicaId, std::uint64_t> dead;
  for (const auto& [number, replica] : policy.deployment().replicas) {
    if (replica.dead_incarnation != 0) dead[number] = replica.dead_incarnation;
  }
  const Machine* store = job_.training.store_machine;
  if (store != nullptr && store->name != start.host) {
    throw Violation("the lighthouse was moved away from its only view store");
  }
  spawn(std::make_unique<LighthouseSupervisor>(cluster_, job_.training, host(start.host),
                                               start.supervisor, *this, dead));
}

void Controller::spawn(std::unique_ptr<Supervisor> supervisor) {
  const Machine& where = *supervisor->machine;
  const bool is_lighthouse = dynamic_cast<LighthouseSupervisor*>(supervisor.get()) != nullptr;
  // A host that is shutting down starts nothing else.
  supervisor->alive = where.is_up && (is_lighthouse || !where.has_notice);
  unstarted_.push_back(supervisor->number);
  job_.supervisors[supervisor->number] = std::move(supervisor);
}

void Controller::stop(SupervisorId number) {
  job_.told_to_stop.insert(number);
  call<Supervisor>(number, [this](Supervisor& to) {
    if (to.machine->session > 0 && to.has_started) cluster_.note("stopped a supervisor late");
    to.kill();
  });
}

void Controller::introduce() {
  LighthouseSupervisor* present = lighthouse();
  const auto all = replicas();
  for (const auto& [replica, supervisor] : all) {
    call<ReplicaSupervisor>(supervisor->number, [present, at = job_.listening](auto& to) {
      to.lighthouse_supervisor = present;
      to.find_lighthouse(at);
    });
  }
  if (present == nullptr || !cluster_.settings.is_detached) return;
  call<LighthouseSupervisor>(present->number, [all](auto& to) { to.meet(all); });
}

void Controller::on_retired(const action::LogRetirement& retired) {
  if (retired.outcome == Outcome::abandoned) cluster_.note("a replica was given up");
  if (retired.outcome == Outcome::displaced)
    cluster_.note("a replica moved", text("{}", retired.replica));
  if (retired.outcome == Outcome::left && !policy.deployment().is_winding_down) {
    throw Violation(text("replica {} has left for good, and nobody asked it to", retired.replica));
  }
}

Machine& Controller::host(const recovery::HostId& name) const {
  return *std::ranges::find(cluster_.hosts, name, &Machine::name);
}

std::map<ReplicaId, ReplicaSupervisor*> Controller::replicas() const {
  std::map<ReplicaId, ReplicaSupervisor*> found;
  for (const auto& [number, each] : policy.deployment().supervisors) {
    if (each.replica)
      found[*each.replica] = dynamic_cast<ReplicaSupervisor*>(job_.supervisors.at(number).get());
  }
  return found;
}

LighthouseSupervisor* Controller::lighthouse() const {
  const std::optional<SupervisorId> number = policy.deployment().lighthouse;
  return number ? dynamic_cast<LighthouseSupervisor*>(job_.supervisors.at(*number).get()) : nullptr;
}

}  // namespace roost::sim::of_recovery
