#include "supervisors.hpp"

#include "base/overloaded.hpp"
#include "controller.hpp"

namespace roost::sim::of_recovery {

using recovery::LighthousePolicy;
using recovery::Order;
using recovery::ReplicaPolicy;

void Supervisor::start() {
  if (!std::exchange(has_started, true)) {
    cluster_.every(*this, cluster_.settings.tick, [this] {
      ++ticks_alone_;
      tick();
      act();
    });
  }
  act();
}

void Supervisor::attach(Controller& controller) {
  controller_ = &controller;
  has_reported_ready_ = false;
  start();
}

void Supervisor::crash() {
  if (!alive) return;
  kill();
  cluster_.send(*machine, *controller_->machine, [this, controller = controller_] {
    if (controller->alive) controller->on_failure(number);
  });
}

void Supervisor::tick() {}

void Supervisor::act() {
  if (machine->has_notice && !std::exchange(has_reported_notice_, true)) {
    report([this](Controller& to) { to.policy.on_notice(number); });
  }
  if (std::exchange(has_reported_ready_, true)) return;
  cluster_.scheduler.on(*this, cluster_.dice.up_to(500ms), [this] {
    const recovery::change::HostReady ready{.host = machine->name,
                                            .name = machine->name,
                                            .sees_run_folder = machine->sees_run_folder,
                                            .gpus = machine->gpus};
    report([this, ready](Controller& to) { to.policy.on_host_ready(number, ready); });
  });
}

void Supervisor::report(std::function<void(Controller&)> tell) {
  stamp_ = std::max(cluster_.unix_time(), stamp_ + 1e-7);
  const Entry entry{stamp_, number, std::move(tell)};
  if (cluster_.settings.is_detached) journal.push_back(entry);
  cluster_.send(*this, *controller_, [to = controller_, entry] { to->take_report(entry); });
}

LighthouseSupervisor::LighthouseSupervisor(Cluster& cluster, Training& training, Machine& where,
                                           SupervisorId own, Controller& controller,
                                           std::map<ReplicaId, std::uint64_t> dead)
    : Supervisor(cluster, where, own, controller),
      training_(training),
      policy_(cluster.settings),
      dead_(std::move(dead)) {}

void LighthouseSupervisor::kill() {
  alive = false;
  if (lighthouse != nullptr) lighthouse->alive = false;
}

void LighthouseSupervisor::meet(std::map<ReplicaId, ReplicaSupervisor*> replicas) {
  replicas_ = std::move(replicas);
  announce();
}

void LighthouseSupervisor::on_death(ReplicaId replica, std::uint64_t incarnation) {
  dead_[replica] = std::max(dead_[replica], incarnation);
  if (lighthouse == nullptr) return;
  cluster_.scheduler.on(*lighthouse, 1ms, [to = lighthouse, replica, incarnation] {
    to->on_death({replica, incarnation});
  });
}

void LighthouseSupervisor::crash_lighthouse() {
  policy_.on_fault();
  act();
}

void LighthouseSupervisor::tick() {
  if (lighthouse != nullptr && cluster_.now() >= lighthouse->frozen_until) {
    policy_.on_answer();
    const bool is_isolated = lighthouse->may_be_isolated();
    if (is_isolated && !was_isolated_)
      report([this](Controller& to) { to.policy.on_isolated(number); });
    was_isolated_ = is_isolated;
  }
  policy_.tick();
}

void LighthouseSupervisor::act() {
  const auto stop = [&](const LighthousePolicy::Stop& /*action*/) {
    std::exchange(lighthouse, nullptr)->alive = false;
  };
  const auto give_up = [&](const LighthousePolicy::GiveUp& /*action*/) {
    report([this](Controller& to) {
      to.policy.on_unfit(number, "the lighthouse fails at every start");
    });
  };
  const auto wake = [&](const recovery::Wake& action) {
    cluster_.scheduler.on(*this, action.delay, [this] { act(); });
  };
  for (const auto& action : policy_.take_actions(cluster_.now())) {
    std::visit(
        Overloaded{stop, give_up, wake, [&](const LighthousePolicy::Start&) { start_lighthouse(); },
                   [&](const recovery::Timeout&) { cluster_.note("a lighthouse froze"); }},
        action);
  }
}

void LighthouseSupervisor::start_lighthouse() {
  cluster_.note("lighthouse started", "on " + machine->name);
  const auto on_listening = [this] {
    listening_ = lighthouse;
    report([this, at = lighthouse](Controller& to) { to.on_listening(number, *at); });
    announce();
  };
  const auto on_evicted = [this](quorum::MemberId member, Cause cause) {
    report([this, member, cause](Controller& to) { to.on_evicted(number, member, cause); });
    if (!replicas_.contains(member.replica)) return;
    ReplicaSupervisor* to = replicas_.at(member.replica);
    cluster_.send(*this, *to, [to, member, cause] { to->on_evicted(member.incarnation, cause); });
  };
  const auto on_deposed = [this] {
    cluster_.note("a lighthouse was deposed");
    crash();
  };
  if (cluster_.settings.is_detached && !machine->sees_run_folder) training_.store_machine = machine;
  lighthouse =
      &lighthouses_.emplace_back(cluster_, training_, *machine,
                                 LighthouseProcess::Hooks{on_listening, on_evicted, on_deposed});
  for (const auto& [replica, incarnation] : dead_) on_death(replica, incarnation);
  if (cluster_.defect != Defect::lighthouse) return;
  lighthouse->alive = false;
  cluster_.scheduler.on(*this, 20ms, [this] { crash_lighthouse(); });
}

void LighthouseSupervisor::announce() {
  if (listening_ == nullptr) return;
  for (const auto& [replica, to] : replicas_) {
    cluster_.send(*this, *to, [to = to, at = listening_] { to->find_lighthouse(at); });
  }
}

ReplicaSupervisor::ReplicaSupervisor(Cluster& cluster, Training& training,
                                     std::vector<Machine*> machines,
                                     const recovery::change::StartReplica& start,
                                     Controller& controller)
    : Supervisor(cluster, *machines[0], start.supervisor, controller),
      replica(start.replica),
      hosts(std::move(machines)),
      training_(training),
      slot_(start.slot),
      policy_(cluster.settings, start.supervisor, start.restarts, machine->gpus > 0) {}

void ReplicaSupervisor::kill() {
  alive = false;
  if (trainer != nullptr) trainer->alive = false;
}

void ReplicaSupervisor::follow(Order order) {
  if (machine->has_notice) policy_.on_notice();
  if (order == Order::leave || order == Order::leave_host) {
    policy_.wind_down(order == Order::leave_host);
  } else if (order == Order::leave_gpus) {
    policy_.leave_gpus();
  } else if (order == Order::halt) {
    policy_.halt();
  } else if (order == Order::job_finished) {
    policy_.on_job_finished();
  } else {
    let_go(order == Order::write_checkpoint_and_go);
  }
  if (has_started) act();
}

void ReplicaSupervisor::find_lighthouse(LighthouseProcess* lighthouse) {
  if (lighthouse == nullptr) return;
  if (lighthouse_ == nullptr || lighthouse->term() > lighthouse_->term()) lighthouse_ = lighthouse;
}

void ReplicaSupervisor::on_evicted(std::uint64_t incarnation, Cause cause) {
  if (incarnation == policy_.incarnation()) fail_trainer(cause);
}

void ReplicaSupervisor::fail_trainer(Cause cause, bool of_gpu) {
  if (!alive || !policy_.is_running()) return;
  report_fault(cause, of_gpu);
  if (machine->has_notice) policy_.on_notice();
  policy_.on_fault(cause, of_gpu);
  act();
}

void ReplicaSupervisor::report_fault(Cause cause, bool of_gpu) {
  cluster_.note("trainer failed", text("(replica {}, cause {})", replica, static_cast<int>(cause)));
  const recovery::JobPolicy::TrainerFault fault{
      cause, 0, of_gpu ? std::optional<std::string>("gpu") : std::nullopt, cluster_.unix_time()};
  report([this, fault](Controller& to) { to.policy.on_trainer_fault(number, fault); });
}

void ReplicaSupervisor::tick() {
  if (is_waiting_to_leave_ && ticks_alone_ > cluster_.settings.ticks_in(10s)) let_go(false);
  if (machine->has_notice) policy_.on_notice();
  const bool is_frozen = policy_.watches_for_freezes() && cluster_.now() < trainer->frozen_until;
  policy_.tick(is_frozen ? std::optional(0U) : std::nullopt);
}

void ReplicaSupervisor::act() {
  if (cluster_.defect == Defect::supervisor && replica == 0) crash();
  if (!alive) return;
  for (const auto& action : policy_.take_actions(cluster_.now())) carry_out(action);
}

void ReplicaSupervisor::carry_out(const ReplicaPolicy::Action& action) {
  const auto report_death = [&](const ReplicaPolicy::ReportDeath& death) {
    if (lighthouse_supervisor == nullptr) return;
    cluster_.send(*this, *lighthouse_supervisor, [this, to = lighthouse_supervisor, death] {
      to->on_death(replica, death.incarnation);
    });
  };
  const auto watch_writers = [&](const ReplicaPolicy::WatchWriters& /*action*/) {
    cluster_.scheduler.on(*trainer, cluster_.dice.up_to(300ms), [this] {
      for (std::uint32_t rank = 0; rank < hosts.size(); ++rank) policy_.on_writer(rank, true);
      act();
    });
  };
  const auto retire = [&](const ReplicaPolicy::Retire& retired) {
    if (retired.outcome == Outcome::failing) cluster_.note("a replica used up its restarts");
    report([this, retired](Controller& to) { to.policy.on_retired(number, retired.outcome); });
  };
  const auto wake = [&](const recovery::Wake& alarm) {
    cluster_.scheduler.on(*this, alarm.delay, [this] { act(); });
  };
  std::visit(
      Overloaded{
          report_death, watch_writers, retire, wake,
          [&](const ReplicaPolicy::StartTrainer& start) { start_trainer(start.incarnation); },
          [&](const ReplicaPolicy::StopTrainer&) { trainer->alive = false; },
          [&](const ReplicaPolicy::AskToLeave&) { trainer->ask_to_leave(); },
          [&](const ReplicaPolicy::ReportWriting&) {},
          [&](const recovery::Timeout& timeout) { report_fault(timeout.cause, false); }},
      action);
}

void ReplicaSupervisor::start_trainer(std::uint64_t incarnation) {
  if (trainer != nullptr && trainer->alive)
    throw Violation("a trainer was started beside the last");
  if (++starts_in_a_row_ > 11) throw Violation("a replica is restarted without end");
  cluster_.note("trainer started", text("(replica {}) on {}", replica, machine->name));
  Trainer::Hooks hooks{
      .find_lighthouse = [this] { return lighthouse_; },
      .on_joined = [this] { policy_.on_joined(); },
      .on_committed =
          [this](std::uint64_t step) {
            starts_in_a_row_ = 0;
            policy_.on_committed(true);
            report([this, step](Controller& to) {
              to.policy.on_committed(replica, step, true, true);
            });
          },
      .on_resumed =
          [this](std::uint64_t step) {
            report([step](Controller& to) { to.policy.on_resumed(step); });
          },
      .on_leaving = [this](std::uint64_t step, bool writes) { on_leaving(step, writes); },
      .on_dismissed =
          [this](Cause cause) {
            cluster_.scheduler.on(*trainer, 1ms, [this, cause] { fail_trainer(cause); });
          }};
  trainer = &trainers_.emplace_back(cluster_, training_, *machine,
                                    quorum::MemberId{replica, incarnation}, std::move(hooks));
  is_waiting_to_leave_ = false;
  for (std::size_t rank = 0; rank < hosts.size(); ++rank) policy_.on_rank_started();
  report([this](Controller& to) { to.policy.on_trainer_started(number); });

  const bool is_on_first = machine == &cluster_.hosts.front();
  const bool has_bad_gpu = cluster_.defect == Defect::gpu && is_on_first && slot_ == 0;
  if (has_bad_gpu || (cluster_.defect == Defect::machine && is_on_first) ||
      (cluster_.defect == Defect::trainer && replica == 0) ||
      std::ranges::any_of(hosts, [](const Machine* host) { return !host->is_up; })) {
    trainer->alive = false;
    cluster_.scheduler.on(*this, cluster_.dice.up_to(200ms), [this, incarnation, has_bad_gpu] {
      if (incarnation != policy_.incarnation()) return;
      fail_trainer(has_bad_gpu ? Cause::gpu : Cause::crash, has_bad_gpu);
    });
  }
}

void ReplicaSupervisor::on_leaving(std::uint64_t step, bool writes) {
  policy_.on_leaving();
  is_waiting_to_leave_ = true;
  if (policy_.has_joined()) {
    report([this, step, writes](Controller& to) { to.policy.on_leaving(number, step, writes); });
  }
  if (writes || !policy_.has_joined()) let_go(writes);
}

void ReplicaSupervisor::let_go(bool must_write) {
  if (!std::exchange(is_waiting_to_leave_, false)) return;
  cluster_.scheduler.on(*trainer, cluster_.dice.up_to(300ms), [this, must_write] {
    if (must_write) {
      training_.checkpoint = std::max(training_.checkpoint, trainer->step());
      report([step = trainer->step()](Controller& to) { to.policy.on_checkpoint(step); });
    }
    if (machine->has_notice) policy_.on_notice();
    for (std::uint32_t rank = 0; rank < hosts.size(); ++rank) {
      policy_.on_rank_ended(rank, Outcome::left);
    }
    act();
  });
}

}  // namespace roost::sim::of_recovery
