#include "scenario.hpp"

namespace roost::sim::of_recovery {

Scenario::Scenario(std::uint64_t seed, bool trace, Coverage& coverage)
    : cluster_(seed, trace, coverage) {
  Dice& dice = cluster_.dice;
  recovery::Settings& settings = cluster_.settings;
  settings.replicas = 1 + dice.below(4);
  settings.hosts_per_replica = dice.percent(20) ? 2 : 1;
  settings.replicas_per_host = settings.hosts_per_replica == 1 ? 1 + dice.below(2) : 1;
  settings.working_hosts = (settings.replicas + settings.replicas_per_host - 1) /
                           settings.replicas_per_host * settings.hosts_per_replica;
  settings.is_detached = dice.percent(50);
  settings.tick = 400ms;
  settings.silence_timeout = 2s;
  settings.host_timeout = 5s;
  job_.training.settings = {.start_replicas = settings.replicas,
                            .start_timeout = 3s,
                            .silence_timeout = settings.silence_timeout,
                            .hang_timeout = 6s,
                            .holder_timeout = 6s,
                            .isolation_timeout = 6s,
                            .stall_timeout = 1h};
  if (dice.percent(40)) cluster_.defect = static_cast<Defect>(1 + dice.below(5));

  const bool shares_folder = settings.hosts_per_replica > 1 || dice.percent(85);
  const std::uint32_t gpus = cluster_.defect == Defect::gpu ? 1 + dice.below(4) : 0;
  const std::uint32_t spares = dice.below(3);
  for (std::uint32_t index = 0; index < settings.working_hosts + spares; ++index) {
    Machine& host = cluster_.hosts.emplace_back(text("host-{}", index), shares_folder, gpus);
    if (index < settings.working_hosts || dice.percent(60)) continue;
    host.is_up = false;
    cluster_.scheduler.after(dice.up_to(20s), [&host] { host.is_up = true; });
  }
}

void Scenario::run() {
  controllers_.emplace_back(cluster_, job_, login_node_).start();
  const auto has_given_up = [this] { return job_.given_up.has_value(); };
  for (std::uint32_t faults = 1 + cluster_.dice.below(10); faults > 0; --faults) {
    const Duration pause = cluster_.dice.up_to(cluster_.dice.percent(40) ? 300ms : 6s);
    if (!run_until(pause, has_given_up)) inject_fault();
  }
  if (controller().alive) controller().death = Controller::Death::never;
  cluster_.note("the faults have stopped");

  // Cuts and notices take their time, and so do budgets.
  if (!run_until(20s, has_given_up) &&
      !run_until(10min, [&] { return has_given_up() || has_recovered(); })) {
    throw Violation("the job has neither recovered nor ended");
  }
  if (has_given_up()) {
    check_giving_up();
  } else {
    cluster_.note("recovered");
    stop();
  }
}

bool Scenario::run_until(Duration limit, const std::function<bool()>& is_done) {
  for (const Time end = cluster_.now() + limit; cluster_.now() < end && !is_done();) {
    bool is_time = false;
    cluster_.scheduler.after(std::min<Duration>(end - cluster_.now(), 500ms),
                             [&] { is_time = true; });
    while (!is_time) cluster_.scheduler.run_next();
    attach_if_needed();
  }
  return is_done();
}

void Scenario::inject_fault() {
  Dice& dice = cluster_.dice;
  Machine& host = cluster_.hosts[dice.below(cluster_.hosts.size())];
  const std::uint32_t roll = dice.below(100);
  if (roll < 15) {
    kill(host, /*is_silent=*/dice.percent(50));
  } else if (roll < 30) {
    cut_off(host, dice.up_to(12s));
  } else if (roll < 38) {  // It flaps.
    for (Duration at{}; at < 9s; at += 3s) {
      cluster_.scheduler.after(at, [this, &host] { cut_off(host, cluster_.dice.up_to(3s)); });
    }
  } else if (roll < 50) {
    give_notice(host);
  } else if (roll < 54) {
    for (Machine& each : cluster_.hosts) give_notice(each);
  } else if (roll < 72 && cluster_.settings.is_detached) {
    disturb_controller();
  } else {
    disturb_process();
  }
}

void Scenario::disturb_process() {
  const std::uint32_t roll = cluster_.dice.below(100);
  const Time thaws = cluster_.now() + cluster_.dice.up_to(8s);
  ReplicaSupervisor* replica = pick(job_.running<ReplicaSupervisor>());
  LighthouseSupervisor* lighthouse = pick(job_.running<LighthouseSupervisor>());
  if (roll < 35 && replica != nullptr) {
    replica->fail_trainer(Cause::crash);
  } else if (roll < 50 && replica != nullptr) {
    replica->trainer->frozen_until = thaws;
  } else if (roll < 75 && lighthouse != nullptr && lighthouse->lighthouse != nullptr) {
    if (roll < 65) {
      lighthouse->crash_lighthouse();
    } else {
      lighthouse->lighthouse->frozen_until = thaws;
    }
  } else if (Supervisor* victim = pick(job_.running<Supervisor>())) {
    cluster_.note("a supervisor crashed", "on " + victim->machine->name);
    victim->crash();
  }
}

void Scenario::disturb_controller() {
  if (!controller().alive) return;
  const std::uint32_t roll = cluster_.dice.below(4);
  if (roll == 0) {
    cut_off(login_node_, cluster_.dice.up_to(12s));
  } else if (roll == 1) {
    controller().alive = false;
  } else {
    controller().death =
        roll == 2 ? Controller::Death::before_recording : Controller::Death::before_sending;
  }
}

void Scenario::kill(Machine& host, bool is_silent) {
  if (!std::exchange(host.is_up, false)) return;
  cluster_.note("a host died", host.name);
  host.has_notice = false;
  ++host.session;
  for (const auto& [id, supervisor] : job_.supervisors) {
    if (supervisor->machine == &host) supervisor->kill();
  }
  for (ReplicaSupervisor* replica : job_.running<ReplicaSupervisor>()) {
    if (std::ranges::count(replica->hosts, &host) > 0) replica->fail_trainer(Cause::crash);
  }
  const Duration noticed = is_silent ? cluster_.settings.host_timeout : 1ms;
  cluster_.scheduler.after(noticed, [this, &host] { controller().on_session_lost(host); });
  cluster_.scheduler.after(noticed + cluster_.dice.up_to(8s), [&host] { host.is_up = true; });
}

void Scenario::cut_off(Machine& machine, Duration duration) {
  if (std::exchange(machine.is_cut_off, true)) return;
  cluster_.note("a machine was cut off",
                text("{} for {:.1f} s", machine.name, in_seconds(duration)));
  cluster_.scheduler.after(duration, [&machine] { machine.is_cut_off = false; });
  if (duration <= cluster_.settings.host_timeout) return;
  cluster_.scheduler.after(cluster_.settings.host_timeout, [this, &machine] {
    ++machine.session;
    for (Machine& host : cluster_.hosts) {
      if (&host == &machine || &machine == &login_node_) lose_session(host);
    }
  });
}

void Scenario::lose_session(Machine& host) {
  controller().on_session_lost(host);
  if (cluster_.settings.is_detached) return;
  for (const auto& [id, supervisor] : job_.supervisors) {  // Their leases end.
    if (supervisor->machine == &host) supervisor->kill();
  }
}

void Scenario::give_notice(Machine& host) {
  if (!host.is_up || std::exchange(host.has_notice, true)) return;
  for (ReplicaSupervisor* replica : job_.running<ReplicaSupervisor>()) {
    if (replica->machine == &host) replica->trainer->ask_to_leave();
  }
  cluster_.scheduler.after(cluster_.dice.up_to(8s), [this, &host] {
    if (host.has_notice) kill(host, /*is_silent=*/false);
  });
}

void Scenario::attach_if_needed() {
  if (controller().alive || std::exchange(is_attaching_, true)) return;
  cluster_.scheduler.after(cluster_.dice.up_to(6s), [this] {
    is_attaching_ = false;
    if (login_node_.is_cut_off) return;
    const Controller& last = controller();
    recovery::Deployment rebuilt;
    for (const recovery::Change& record : job_.records) rebuilt.apply(record, cluster_.settings);
    if (last.death != Controller::Death::before_recording && rebuilt != last.policy.deployment()) {
      throw Violation("the records do not give the deployment that the last controller had");
    }
    controllers_.emplace_back(cluster_, job_, login_node_).attach();
  });
}

// Every replica trains, exactly once, or has been given up.
bool Scenario::has_recovered() const {
  const Controller& last = controllers_.back();
  const recovery::Deployment& deployment = last.policy.deployment();
  const auto running = job_.running<ReplicaSupervisor>();
  const auto is_well = [&](const auto& entry) {
    const auto& [id, replica] = entry;
    const auto count = std::ranges::count(running, id, &ReplicaSupervisor::replica);
    if (replica.outcome) return count == 0;
    if (count != 1) return false;
    const Trainer& trainer =
        *(*std::ranges::find(running, id, &ReplicaSupervisor::replica))->trainer;
    return trainer.alive && trainer.commits() >= 3 && trainer.step() == job_.training.step;
  };
  return last.alive && deployment.has_begun && job_.running<LighthouseSupervisor>().size() == 1 &&
         std::ranges::all_of(deployment.replicas, is_well);
}

void Scenario::check_giving_up() {
  const recovery::Deployment& deployment = controller().policy.deployment();
  if (cluster_.defect == Defect::supervisor || cluster_.defect == Defect::lighthouse) {
    cluster_.note("gave up on what fails everywhere");
  } else if (deployment.pinned) {
    cluster_.note("gave up with the only view store");
  } else if (!deployment.has_begun) {
    cluster_.note("gave up for lack of hosts at the start");
  } else {
    throw Violation("the job gave up although it could have gone on: " +
                    job_.given_up.value().reason);
  }
}

void Scenario::stop() {
  Controller& last = controller();
  const recovery::Deployment& deployment = last.policy.deployment();
  const bool was_training = deployment.has_placed_replicas();
  if (!was_training && cluster_.defect == Defect::none)
    throw Violation("every replica was given up");
  const std::uint64_t step = job_.training.step;
  run_until(10s, [&] { return job_.training.step > step + 2; });
  if (was_training && job_.training.step <= step + 2) throw Violation("the job stands still");

  last.policy.wind_down();
  last.act();
  if (!run_until(30s, [&] { return !deployment.has_placed_replicas(); })) {
    throw Violation("a replica has not left when it was asked to");
  }
  if (was_training && job_.training.checkpoint != job_.training.step) {
    throw Violation("the last step is in no checkpoint");
  }
  last.policy.halt();
  last.act();
  if (!run_until(15s, [&] { return last.has_halted; })) throw Violation("the job has not halted");
}

}  // namespace roost::sim::of_recovery
