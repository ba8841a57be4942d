#include "recovery/job_policy.hpp"

#include <tuple>
#include <utility>

#include "base/text.hpp"

namespace roost::recovery {
namespace {

// What never gets to work on this many hosts is itself at fault.
constexpr std::uint32_t max_hosts_in_vain = 3;
// A scheduler's notices to several hosts come at about the same time, but not all at once.
constexpr std::uint64_t ticks_for_further_notices = 2;
constexpr double fault_window_seconds = 1800;
constexpr std::chrono::seconds silent_supervisor_timeout{10};
constexpr const char* cannot_move =
    "the lighthouse cannot move, since the job is detached and its hosts share no run folder";

bool may_be_the_machines(Cause cause) {
  return cause == Cause::crash || cause == Cause::silent || cause == Cause::hung ||
         cause == Cause::cut_off || cause == Cause::diverged || cause == Cause::gpu;
}

}  // namespace

JobPolicy::JobPolicy(const Settings& settings, SupervisorId first_id)
    : settings_(settings), first_id_(first_id) {}

template <typename T>
void JobPolicy::commit(T change) {
  job_.apply(effects_.changes.emplace_back(change), settings_);
  if constexpr (std::is_constructible_v<Action, T>)
    effects_.actions.emplace_back(std::move(change));
  must_decide_ = true;
}

void JobPolicy::restore(const Change& change) {
  is_catching_up_ = true;
  job_.apply(change, settings_);
}

void JobPolicy::on_attached(const std::vector<Loss>& gone) {
  is_catching_up_ = false;
  must_decide_ = true;
  const bool has_finished = std::ranges::any_of(
      job_.replicas, [](const auto& entry) { return entry.second.outcome == Outcome::finished; });
  const auto is_gone = [&](const auto& entry) {
    return std::ranges::find(gone, entry.first, &Loss::supervisor) != gone.end();
  };
  // The supervisors end by themselves some time after their job.
  is_over_ = is_over_ || (has_finished && std::ranges::all_of(job_.supervisors, is_gone));
  failures_.on_attached(gone);
  stop_again(std::nullopt);
  // The last controller may have died before its orders were sent.
  for (const auto& [id, replica] : job_.replicas) {
    if (replica.hosts.empty()) continue;
    if (is_over_) {
      effects_.actions.emplace_back(action::LogRetirement{id, Outcome::late});
    } else if (has_finished) {
      order(id, Order::job_finished);
    } else if (job_.is_winding_down) {
      order(id, Order::leave);
    } else if (placement_.is_on_draining_host(id)) {
      order(id, Order::leave_host);
    } else if (placement_.is_in_bad_slot(id)) {
      order(id, Order::leave_gpus);
    }
  }
}

bool JobPolicy::add_host(const HostId& id, std::string name) {
  if (is_over_ || job_.hosts.contains(id)) return false;
  stop_again(id);
  commit(change::AddHost{id, std::move(name), next_id()});
  return true;
}

void JobPolicy::add_own_machine(const change::HostReady& ready) {
  commit(change::AddHost{ready.host, ready.name, 0});
  commit(ready);
}

void JobPolicy::on_host_gone(const HostId& id, const std::string& detail) {
  if (!is_over_ && job_.hosts.contains(id)) lose_host(id, Cause::lost, detail);
}

void JobPolicy::add_replica(ReplicaId id) {
  if (!job_.replicas.contains(id)) commit(change::QueueReplica{id});
}

void JobPolicy::wind_down() {
  commit(change::WindDown{});
  order_all(Order::leave);
}

void JobPolicy::halt() {
  is_over_ = is_halting_ = true;
  stop_lighthouse();  // So that nothing more is committed, and no `once` begins.
  writing_.clear();
  for (const auto& [id, replica] : job_.replicas) {
    if (replica.supervisor) writing_[id] = ticks_;
  }
  order_all(Order::halt);
}

void JobPolicy::finish() {
  is_over_ = true;
  stop_again(std::nullopt);
}

void JobPolicy::tick() {
  ++ticks_;
  std::erase_if(writing_, [&](const auto& entry) {
    return ticks_ - entry.second >= settings_.ticks_in(silent_supervisor_timeout);
  });
  if (is_over_ || is_catching_up_) return;
  must_decide_ = true;
  failures_.tick();

  // A lighthouse that may be cut off is moved before it evicts the replicas that are not.
  const std::optional<HostId> host = lighthouse_host();
  const std::uint64_t limit =
      std::max<std::uint64_t>(settings_.ticks_in(settings_.silence_timeout) / 2, 2);
  if (!host || std::min(failures_.silence_of(job_.lighthouse.value()), silence_of(*host)) < limit) {
    return;
  }
  const std::optional<HostId> other = best_host_for_lighthouse();
  // If no host answers, it may be the controller that is cut off.
  if (other && silence_of(*other) == 0) move_lighthouse("its host does not answer");
}

void JobPolicy::on_host_ready(SupervisorId from, const change::HostReady& ready) {
  const Supervisor* supervisor = find(from);
  if (supervisor != nullptr && !job_.hosts.at(supervisor->host).ready) commit(ready);
}

void JobPolicy::on_notice(SupervisorId from) {
  if (const Supervisor* supervisor = find(from)) drain(supervisor->host, Drain::notice);
}

void JobPolicy::on_unfit(SupervisorId from, const std::string& reason) {
  const Supervisor* supervisor = find(from);
  if (supervisor == nullptr) return;
  if (supervisor->role == Role::host) {
    lose_host(supervisor->host, Cause::unfit, reason);
  } else {
    give_up_on_host(supervisor->replica, supervisor->host, reason);
  }
}

void JobPolicy::on_listening(SupervisorId from) {
  if (find(from) == nullptr) return;
  is_lighthouse_new_ = true;
  if (!job_.has_views) commit(change::ClaimViews{});
}

// If the replicas' hosts answer the controller, the lighthouse's host is to blame. The lighthouse
// moves only once until a step is committed, since another host may be no better.
void JobPolicy::on_isolated(SupervisorId from) {
  const Supervisor* supervisor = find(from);
  if (supervisor == nullptr || has_fled_isolation_ || job_.pinned) return;
  std::size_t placed = 0;
  std::size_t answering = 0;
  for (const auto& [id, replica] : job_.replicas) {
    if (replica.hosts.empty()) continue;
    ++placed;
    if (replica.hosts[0] != supervisor->host && silence_of(replica.hosts[0]) <= 1) ++answering;
  }
  if (2 * answering <= placed) return;
  has_fled_isolation_ = true;
  isolated_.insert(supervisor->host);
  move_lighthouse("it does not hear most of the replicas");
}

void JobPolicy::on_trainer_started(SupervisorId from) {
  if (const auto id = replica_of(from); id && !is_halting_) writing_.erase(*id);
}

void JobPolicy::on_trainer_fault(SupervisorId from, const TrainerFault& fault) {
  const std::optional<ReplicaId> id = replica_of(from);
  if (!id || is_over_) return;
  const Replica& replica = job_.replicas.at(*id);
  handover_.on_gone(*id);
  if (fault.at <= replica.last_fault) return;  // An earlier controller has counted it.

  const bool is_drill = drilled_.erase(*id) > 0;
  const HostId host = replica.hosts.at(fault.rank.value_or(0) / settings_.ranks_per_host);
  const bool blames_host =
      !is_drill && may_be_the_machines(fault.cause) && (fault.rank || replica.hosts.size() == 1);
  const bool blames_gpu = !is_drill && fault.gpu;
  const bool gpu_keeps_failing = blames_gpu && replica.last_gpu_fault &&
                                 fault.at - *replica.last_gpu_fault < fault_window_seconds;
  commit(change::CountFault{*id, fault.at, blames_host ? std::optional(host) : std::nullopt,
                            blames_gpu});

  if (gpu_keeps_failing) on_gpu_fault(*id, host, fault.gpu.value());
  const std::deque<double>& times = job_.hosts.at(host).faults;
  if (blames_host && times.size() == Deployment::faults_of_a_bad_host &&
      fault.at - times.front() < fault_window_seconds && placement_.could_do_without(host)) {
    drain(host, Drain::set_aside);
  }
}

void JobPolicy::on_leaving(SupervisorId from, std::uint64_t step, bool writes) {
  if (const auto id = replica_of(from); id && !is_over_) handover_.on_leaving(*id, step, writes);
}

void JobPolicy::on_writing(SupervisorId from) {
  if (const auto id = replica_of(from)) writing_[*id] = ticks_;
}

void JobPolicy::on_retired(SupervisorId from, Outcome outcome) {
  const std::optional<ReplicaId> id = replica_of(from);
  if (!id) return;
  writing_.erase(*id);
  if (outcome == Outcome::failing) {
    failing_.insert(from);
  } else if (!is_over_) {
    retire(*id, outcome);
  }
}

void JobPolicy::on_committed(ReplicaId id, std::uint64_t step, bool is_voter,
                             bool has_contributed) {
  if (is_voter) handover_.on_committed(id, step);
  if (!has_contributed) return;
  restarts_.erase(id);
  restarts_.erase(std::nullopt);
  has_fled_isolation_ = false;
  if (job_.lighthouse && std::exchange(is_lighthouse_new_, false)) {
    effects_.actions.emplace_back(action::ReportProgress{*job_.lighthouse});
  }
}

bool JobPolicy::is_another_leaving(ReplicaId id) const {
  const auto is_displaced = [&](const auto& entry) {
    return entry.first != id && placement_.is_on_draining_host(entry.first);
  };
  return handover_.has_other_than(id) || writing_.size() > writing_.count(id) ||
         std::ranges::any_of(job_.replicas, is_displaced);
}

Effects JobPolicy::take_effects(Time now) {
  const FailureDetector::Verdict verdict = failures_.take_verdict();
  for (const Loss& loss : verdict.losses) on_loss(loss, now);
  if (!is_catching_up_ && !is_over_) retire_failing_replicas();
  if (verdict.needs_ping) effects_.actions.emplace_back(action::PingHosts{});
  if (verdict.is_out_of_touch && !std::exchange(is_over_, true)) {
    effects_.actions.emplace_back(action::LoseTouch{});
  }
  if (must_decide_ && !is_over_ && !is_catching_up_) decide(now);

  const auto is_about_to_leave = [&](ReplicaId id) {
    return job_.is_winding_down || !job_.replicas.contains(id) ||
           !job_.replicas.at(id).supervisor || placement_.is_on_draining_host(id);
  };
  for (const auto& [id, must_write] : handover_.decide(is_about_to_leave, now)) {
    order(id, must_write ? Order::write_checkpoint_and_go : Order::go_without_checkpoint);
  }
  if (is_halting_ && writing_.empty()) {
    is_halting_ = false;
    effects_.actions.emplace_back(action::Halted{});
  }
  return std::exchange(effects_, {});
}

void JobPolicy::on_loss(const Loss& loss, Time now) {
  if (const auto id = replica_of(loss.supervisor)) writing_.erase(*id);
  if (find(loss.supervisor) == nullptr) return;  // It has gone with its host.
  const auto [role, host, replica] = *find(loss.supervisor);
  if (role == Role::host) {
    lose_host(host, Cause::lost, loss.detail);
    return;
  }
  effects_.actions.emplace_back(
      action::LogFault{role, replica, loss.cause, loss.detail, job_.hosts.at(host).name});
  if (replica && (job_.is_winding_down || placement_.is_on_draining_host(*replica))) {
    retire(*replica, Outcome::left);
    return;
  }
  Restarts& restarts = restarts_[replica];
  const std::optional<Time> due = restarts.budget.spend(now);
  if (!due) {
    give_up_on_host(replica, host,
                    text("the {} fails at every start", replica ? "supervisor" : "lighthouse"));
    return;
  }
  restarts.due = *due;
  if (replica) {
    stop_replica(*replica, /*trainer_is_dead=*/true);
  } else {
    stop_lighthouse();
  }
}

void JobPolicy::give_up_on_host(Workload workload, const HostId& id, const std::string& reason) {
  Restarts& restarts = restarts_[workload];
  restarts.budget.reset();
  if (++restarts.hosts_in_vain >= max_hosts_in_vain || job_.hosts.size() == 1) {
    give_up(reason);
  } else {
    lose_host(id, Cause::unfit, reason);
  }
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the caller's id goes with the host.
void JobPolicy::lose_host(HostId id, Cause cause, const std::string& detail) {
  const Host host = job_.hosts.at(id);
  const auto log = [&](std::optional<ReplicaId> victim) {
    effects_.actions.emplace_back(action::LogFault{Role::host, victim, cause, detail, host.name});
  };
  // One that was never ready is no news after the start, since it is tried again and again.
  const bool is_expected = host.drain || (!host.ready && job_.has_begun);
  if (host.replicas.empty() && (cause == Cause::unfit || !is_expected)) log(std::nullopt);
  if (lighthouse_host() == id) stop_lighthouse();
  for (const ReplicaId replica : host.replicas) {
    log(replica);
    stop_replica(replica, /*trainer_is_dead=*/true);
    commit(change::VacateReplica{replica, Outcome::displaced});
  }
  release(id, /*is_lost=*/true, /*avoid=*/cause == Cause::unfit);
  if (job_.pinned == id) give_up(text("{} was lost, and {}", host.name, cannot_move));
}

// The replica moves to other GPUs if there are any.
void JobPolicy::on_gpu_fault(ReplicaId id, const HostId& host, const std::string& gpu) {
  if (placement_.is_in_bad_slot(id)) return;
  if (!placement_.has_other_slots(host)) {
    if (placement_.could_do_without(host)) drain(host, Drain::set_aside);
  } else if (placement_.could_do_without_slot_of(id)) {
    commit(change::SetSlotAside{host, placement_.gpu_slot_of(id)});
    effects_.actions.emplace_back(action::LogBadGpu{id, job_.hosts.at(host).name, gpu});
    order(id, Order::leave_gpus);
  }
}

void JobPolicy::retire(ReplicaId id, Outcome outcome) {
  const std::vector<HostId> hosts = job_.replicas.at(id).hosts;
  stop_replica(id, /*trainer_is_dead=*/outcome != Outcome::finished);
  if (outcome == Outcome::finished && !job_.is_winding_down) {
    commit(change::WindDown{});
    order_all(Order::job_finished);
  }
  const bool had_bad_gpus = placement_.is_in_bad_slot(id);
  const bool blames_hosts = outcome == Outcome::failing && !had_bad_gpus && may_blame_hosts_of(id);
  if (outcome == Outcome::failing) {
    outcome = had_bad_gpus || blames_hosts ? Outcome::displaced : Outcome::abandoned;
  } else if (outcome == Outcome::left && placement_.is_on_draining_host(id)) {
    outcome = Outcome::displaced;
  }
  const bool has_nowhere_to_go = job_.is_winding_down || (settings_.is_local && !had_bad_gpus);
  if (outcome == Outcome::displaced && has_nowhere_to_go) outcome = Outcome::left;

  commit(change::VacateReplica{id, outcome});
  if (blames_hosts) {
    for (const HostId& host : hosts) drain(host, Drain::set_aside);
  }
  effects_.actions.emplace_back(action::LogRetirement{id, outcome});
}

// A replica on several hosts also uses up its restarts if one of them is gone, which is not its
// fault. So it is judged only while they all answer.
void JobPolicy::retire_failing_replicas() {
  const auto is_silent = [&](const HostId& host) { return silence_of(host) > 1; };
  for (const SupervisorId supervisor : std::exchange(failing_, {})) {
    const std::optional<ReplicaId> id = replica_of(supervisor);
    if (!id) continue;
    if (std::ranges::any_of(job_.replicas.at(*id).hosts, is_silent)) {
      failing_.insert(supervisor);
    } else {
      retire(*id, Outcome::failing);
    }
  }
}

bool JobPolicy::may_blame_hosts_of(ReplicaId id) {
  const std::vector<HostId>& hosts = job_.replicas.at(id).hosts;
  if (++restarts_[id].hosts_in_vain >= max_hosts_in_vain || job_.hosts.size() == hosts.size() ||
      (job_.pinned && std::ranges::find(hosts, *job_.pinned) != hosts.end())) {
    return false;
  }
  // Its neighbours may be doing well.
  return job_.hosts.at(hosts[0]).replicas.size() == 1 || placement_.could_do_without(hosts[0]);
}

// The host's replicas leave at the end of a step.
void JobPolicy::drain(const HostId& id, Drain why) {
  const Host& host = job_.hosts.at(id);
  if (host.drain || (why == Drain::set_aside && job_.pinned == id)) return;
  commit(change::DrainHost{id, why});
  draining_since_[id] = ticks_;
  for (const ReplicaId replica : host.replicas) order(replica, Order::leave_host);
  if (job_.pinned == id) {
    effects_.actions.emplace_back(action::GiveUp{
        text("{} is leaving the job, and {}", host.name, cannot_move), /*can_checkpoint=*/true});
  }
}

void JobPolicy::move_lighthouse(const char* why) {
  const std::string& name = job_.hosts.at(lighthouse_host().value()).name;
  effects_.actions.emplace_back(action::LogFault{Role::lighthouse, {}, Cause::silent, why, name});
  stop_lighthouse();
}

void JobPolicy::give_up(std::string reason) {
  is_over_ = true;
  effects_.actions.emplace_back(action::GiveUp{std::move(reason)});
}

void JobPolicy::decide(Time now) {
  if (job_.has_begun || begin(now)) {
    restart_supervisors(now);
    place_lighthouse(now);
    release_drained_hosts();
    if (job_.lighthouse && !job_.is_winding_down) {
      if (!job_.queue.empty()) place_replicas(placement_.open_hosts(), /*is_news=*/true);
      warm_spares();
    }
  }
  must_decide_ = false;
}

bool JobPolicy::begin(Time now) {
  const auto is_ready = [](const auto& entry) { return entry.second.ready.has_value(); };
  if (!std::ranges::all_of(job_.hosts, is_ready)) return false;
  std::vector<HostId> hosts = placement_.open_hosts();
  if (hosts.size() < settings_.working_hosts) {
    give_up(text("it needs {} hosts, and has {}", settings_.working_hosts, hosts.size()));
    return false;
  }
  const auto is_on_loopback = [&](const HostId& id) {
    return job_.hosts.at(id).ready.value().is_on_loopback;
  };
  const auto hidden = std::ranges::find_if(hosts, is_on_loopback);
  if (hidden != hosts.end() && !std::ranges::all_of(hosts, is_on_loopback)) {
    const change::HostReady& host = job_.hosts.at(*hidden).ready.value();
    give_up(
        text("the other hosts cannot reach {} at {}; give its address in the network in place of "
             "its name",
             host.name, host.ip));
    return false;
  }
  commit(change::Begin{});
  hosts.resize(settings_.working_hosts);  // The last ones are the spares.
  std::vector<Action>& actions = effects_.actions;
  const auto first_replica = std::ssize(actions);
  place_replicas(hosts, /*is_news=*/false);
  const auto lighthouse = std::ssize(actions);
  place_lighthouse(now);
  // It was placed last, to get the emptiest host, and starts first, since all others wait for it.
  std::rotate(actions.begin() + first_replica, actions.begin() + lighthouse, actions.end());
  return true;
}

void JobPolicy::place_lighthouse(Time now) {
  const std::optional<HostId> present = lighthouse_host();
  if (present && !has_drained_long_enough(*present)) return;
  const std::optional<HostId> target = best_host_for_lighthouse();
  if (present && target && job_.hosts.at(*target).drain) return;
  if (target || !job_.has_placed_replicas()) stop_lighthouse();
  if (target && now >= restarts_[std::nullopt].due) {
    commit(change::StartLighthouse{next_id(), *target});
  }
}

// A spare if there is one, so that its loss costs no replica. A draining host if no other answers,
// since the replicas need a lighthouse in order to leave.
std::optional<HostId> JobPolicy::best_host_for_lighthouse() const {
  const bool needs_run_folder = settings_.is_detached && !job_.pinned && job_.has_views;
  const bool has_replicas = job_.has_placed_replicas();
  std::vector<HostId> candidates;
  for (const auto& [id, host] : job_.hosts) {
    if (host.ready && (!host.drain || has_replicas) && job_.pinned.value_or(id) == id &&
        (host.ready->sees_run_folder || !needs_run_folder)) {
      candidates.push_back(id);
    }
  }
  if (candidates.empty()) return std::nullopt;
  return std::ranges::min(candidates, {}, [&](const HostId& id) {
    const Host& host = job_.hosts.at(id);
    return std::tuple(silence_of(id) > 1, host.drain.has_value(), isolated_.contains(id),
                      !host.ready.value().sees_run_folder, host.replicas.size(), host.supervisor);
  });
}

void JobPolicy::release_drained_hosts() {
  const std::optional<HostId> in_use = lighthouse_host();
  // A scheduler may end all hosts when one ends.
  if (job_.evacuated && in_use && job_.hosts.at(*in_use).drain) return;
  std::vector<HostId> idle;
  for (const auto& [id, host] : job_.hosts) {
    if (has_drained_long_enough(id) && host.replicas.empty() && in_use != id) idle.push_back(id);
  }
  for (const HostId& id : idle)
    release(id, /*is_lost=*/false, job_.hosts.at(id).drain == Drain::set_aside);
}

void JobPolicy::release(const HostId& id, bool is_lost, bool avoid) {
  const Host& host = job_.hosts.at(id);
  auto evacuated = host.drain == Drain::notice ? job_.evacuated : std::nullopt;
  if (host.supervisor != 0) {
    commit(change::StopSupervisor{.supervisor = host.supervisor,
                                  .has_cleanup = !is_lost || silence_of(id) <= 1});
  }
  commit(change::RemoveHost{id});
  draining_since_.erase(id);
  warm_.erase(id);
  isolated_.erase(id);
  if (!evacuated) {
    effects_.actions.emplace_back(action::ReplaceHost{id, avoid});
  } else if (!job_.evacuated) {  // It was the last.
    evacuated->push_back(id);
    effects_.actions.emplace_back(action::RenewHosts{std::move(*evacuated)});
  }
}

void JobPolicy::restart_supervisors(Time now) {
  for (const auto& [id, replica] : job_.replicas) {
    if (replica.supervisor || replica.hosts.empty()) continue;
    if (job_.is_winding_down || placement_.is_on_draining_host(id) ||
        placement_.is_in_bad_slot(id)) {
      retire(id, Outcome::displaced);
    } else if (now >= restarts_[id].due) {
      commit(change::StartReplica{next_id(), id, replica.hosts, replica.slot, replica.restarts});
    }
  }
}

void JobPolicy::place_replicas(const std::vector<HostId>& candidates, bool is_news) {
  while (!job_.queue.empty()) {
    const std::vector<HostId> hosts = placement_.hosts_for_replica(candidates);
    if (hosts.empty()) return;
    const ReplicaId id = job_.queue.front();
    if (is_news || id >= settings_.replicas) {
      action::LogPlacement placed{id};
      for (const HostId& host : hosts) placed.host_names.push_back(job_.hosts.at(host).name);
      effects_.actions.emplace_back(std::move(placed));
    }
    commit(change::StartReplica{next_id(), id, hosts, placement_.free_slot(hosts[0]),
                                job_.replicas.at(id).restarts});
  }
}

void JobPolicy::warm_spares() {
  for (const auto& [id, host] : job_.hosts) {
    if (host.supervisor != 0 && host.ready && warm_.insert(id).second && host.replicas.empty()) {
      effects_.actions.emplace_back(action::WarmUp{host.supervisor});
    }
  }
}

void JobPolicy::stop_lighthouse() {
  if (job_.lighthouse) commit(change::StopSupervisor{*job_.lighthouse});
}

void JobPolicy::stop_replica(ReplicaId id, bool trainer_is_dead) {
  const Replica& replica = job_.replicas.at(id);
  handover_.on_gone(id);
  if (!replica.supervisor) return;
  commit(change::StopSupervisor{*replica.supervisor, trainer_is_dead});
  if (trainer_is_dead && job_.lighthouse) {
    effects_.actions.emplace_back(
        action::ReportDeath{*job_.lighthouse, id, replica.dead_incarnation});
  }
}

void JobPolicy::order(ReplicaId id, Order order) {
  if (const auto& supervisor = job_.replicas.at(id).supervisor) {
    effects_.actions.emplace_back(action::OrderReplica{*supervisor, order});
  }
}

void JobPolicy::order_all(Order order) {
  for (const auto& [id, replica] : job_.replicas) this->order(id, order);
}

void JobPolicy::stop_again(const std::optional<HostId>& host) {
  for (const auto& [id, where] : job_.stopped) {
    if (host.value_or(where) == where) effects_.actions.emplace_back(action::StopAgain{id});
  }
}

SupervisorId JobPolicy::next_id() const {
  return std::max(job_.last_id, first_id_) + incarnations_per_supervisor;
}

// Nothing once the job is over, so that reports and losses then change nothing.
const Supervisor* JobPolicy::find(SupervisorId id) const {
  const auto supervisor = job_.supervisors.find(id);
  return is_over_ || supervisor == job_.supervisors.end() ? nullptr : &supervisor->second;
}

std::optional<ReplicaId> JobPolicy::replica_of(SupervisorId id) const {
  const auto supervisor = job_.supervisors.find(id);
  return supervisor == job_.supervisors.end() ? std::nullopt : supervisor->second.replica;
}

std::optional<HostId> JobPolicy::lighthouse_host() const {
  if (!job_.lighthouse) return std::nullopt;
  return job_.supervisors.at(*job_.lighthouse).host;
}

std::uint64_t JobPolicy::silence_of(const HostId& id) const {
  return failures_.silence_of(job_.hosts.at(id).supervisor);
}

bool JobPolicy::has_drained_long_enough(const HostId& id) const {
  const auto since = draining_since_.find(id);
  return job_.hosts.at(id).drain &&
         ticks_ - (since == draining_since_.end() ? 0 : since->second) >= ticks_for_further_notices;
}

}  // namespace roost::recovery
