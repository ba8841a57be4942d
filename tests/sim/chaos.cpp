#include "chaos.hpp"

#include <algorithm>

namespace roost::sim {
namespace {

constexpr Duration longest_fault = 3s;
constexpr Duration time_to_recover = 35s;

}  // namespace

void Chaos::run() {
  sim_.note(text("job: {}", sim_.program.name));
  sim_.scheduler.weather = {sim_.dice.percent(50) ? sim_.dice.below(30) : 0, sim_.dice.below(20),
                            sim_.dice.below(15)};
  flips_ = sim_.dice.percent(30);
  if (sim_.dice.percent(15)) sim_.program.end = sim_.program.start_of_pass(1 + sim_.dice.below(8));
  world_.start_lighthouse();
  for (std::uint32_t replica = 0; replica < sim_.replicas; ++replica) {
    sim_.scheduler.after(sim_.dice.up_to(200ms), [this, replica] { world_.start_member(replica); });
  }
  sim_.scheduler.after(sim_.dice.up_to(1s), [this] { inject_fault(); });
  if (sim_.dice.percent(4))
    sim_.scheduler.after(sim_.dice.up_to(2s), [this] { sim_.restarts = false; });
  run_until(2s + sim_.dice.up_to(12s), [this] { return world_.has_ended(); });

  sim_.note("the faults stop");
  sim_.chaos = false;
  sim_.scheduler.weather = {};
  run_until(longest_fault, [this] { return world_.has_ended(); });
  if (recovers() && sim_.restarts && sim_.replicas > 1 && sim_.program.end == UINT64_MAX)
    rejoin_calmly();
  if (!world_.has_ended()) finish();
  if (world_.view().ending) sim_.note("ended: " + quorum::describe(*world_.view().ending));
}

// Runs until all replicas train again. Returns false if the job has ended instead.
bool Chaos::recovers() {
  std::vector<std::uint64_t> before;
  before.reserve(sim_.members.size());
  for (const MemberNode& node : sim_.members) before.push_back(node.applied);
  const auto trains = [&](const auto& entry) {
    const MemberNode& node = *entry.second;
    const std::size_t index = node.member_id.incarnation - 1;
    return node.alive ? node.applied >= 6 + (index < before.size() ? before[index] : 0)
                      : !sim_.restarts;
  };
  if (!run_until(time_to_recover + (sim_.restarts ? 0s : 2 * sim_.settings.stall_timeout),
                 [&] { return world_.has_ended() || std::ranges::all_of(sim_.current, trains); })) {
    throw Violation(text("no progress: the job is at round {} and has {} of {} replicas",
                         sim_.referee.newest().round, world_.view().voters.size(), sim_.replicas));
  }
  return !world_.has_ended();
}

// Without other faults, healing must get no voter removed and no learner dismissed.
void Chaos::rejoin_calmly() {
  sim_.calm = true;
  world_.crash(*sim_.current.at(sim_.dice.below(sim_.replicas)));
  if (!recovers()) throw Violation("the job ended at the loss of one replica");
  sim_.calm = false;
  sim_.note("recovered, and healed once more");
}

void Chaos::finish() {
  std::uint64_t line = 0;
  for (const MemberNode& node : sim_.members) line = std::max(line, node.model.line);
  sim_.program.end =
      std::min(sim_.program.end, sim_.program.start_of_pass((line / sim_.program.loop.size()) + 2));
  const auto is_over = [this] {
    return world_.has_ended() ||
           (!sim_.restarts && std::ranges::none_of(sim_.members, &Node::alive));
  };
  if (!run_until(time_to_recover + (2 * sim_.settings.stall_timeout), is_over)) {
    throw Violation("the program has an end, and the job has none");
  }
}

bool Chaos::run_until(Duration limit, const std::function<bool()>& done) {
  const Time deadline = sim_.scheduler.now() + limit;
  while (!done() && sim_.scheduler.now() < deadline) sim_.scheduler.run_next();
  return done();
}

void Chaos::inject_fault() {
  if (!sim_.chaos) return;
  if (sim_.dice.percent(65) && !sim_.current.empty()) {
    MemberNode& victim =
        *std::next(sim_.current.begin(), sim_.dice.below(sim_.current.size()))->second;
    sim_.dice.percent(45) ? end_member(victim) : disturb_member(victim);
  } else if (world_.leader() != nullptr) {
    inject_lighthouse_fault(*world_.leader());
  }
  // Faults often come in bursts, since most bugs need a second fault during the recovery from the
  // first.
  sim_.scheduler.after(sim_.dice.up_to(sim_.dice.percent(40) ? 30ms : 1500ms),
                       [this] { inject_fault(); });
}

void Chaos::end_member(MemberNode& victim) {
  // Mostly spare the last holder, or few runs would get far.
  const auto holders = std::ranges::count_if(
      sim_.members, [&](const MemberNode& node) { return world_.is_holder(node); });
  if (holders == 1 && world_.is_holder(victim) && sim_.dice.percent(70)) return;
  const std::uint32_t kind = sim_.dice.below(100);
  if (kind < 65) {
    sim_.note("fault: member crash", victim);
    world_.crash(victim);
  } else if (kind < 70) {
    sim_.note("fault: all voters crash");
    for (const quorum::Voter& voter : world_.view().voters) world_.crash(sim_.find(voter.member));
    // Those who have begun to replay cannot bootstrap the job again.
    const auto replays = [](const MemberNode& node) { return node.alive && node.started; };
    if (std::ranges::any_of(sim_.members, replays) && sim_.dice.percent(50)) sim_.restarts = false;
  } else if (kind < 80) {
    sim_.note("fault: a replacement starts beside a live member", victim);
    world_.start_member(victim.member_id.replica);
  } else {
    sim_.note("fault: member is asked to leave", victim);
    victim.machine->ask_to_leave();
  }
}

void Chaos::disturb_member(MemberNode& victim) {
  const Duration duration = sim_.dice.up_to(longest_fault);
  const std::uint32_t kind = sim_.dice.below(100);
  if (flips_ && sim_.dice.percent(40)) {
    sim_.note("fault: a weight flips", victim);
    victim.model.flipped ^= std::uint64_t{1} << sim_.dice.below(64);
  } else if (kind < 25) {
    sim_.note("fault: member freeze", victim);
    victim.frozen_until = sim_.scheduler.now() + duration;
  } else if (kind < 40) {
    sim_.note("fault: trainer hang", victim);
    victim.stuck_until = sim_.scheduler.now() + duration;
  } else if (kind < 50) {
    sim_.note("fault: one rank freezes", victim);
    victim.stuck_until = sim_.scheduler.now() + duration;
    victim.machine->set_silent_rank(1);
    sim_.scheduler.on(victim, duration,
                      [&victim] { victim.machine->set_silent_rank(std::nullopt); });
  } else if (kind < 60 && victim.lighthouse != nullptr) {
    sim_.note("fault: connection reset", victim);
    victim.lighthouse->machine->on_disconnect(victim.member_id);
  } else {
    sim_.note("fault: member partition", victim);
    cut_off(victim, duration);
  }
}

void Chaos::inject_lighthouse_fault(LighthouseNode& victim) {
  const Duration duration = sim_.dice.up_to(longest_fault);
  const std::uint32_t kind = sim_.dice.below(100);
  if (kind < 45) {
    sim_.note("fault: lighthouse crash");
    world_.crash(victim);
    return;
  }
  if (kind < 65) {
    sim_.note("fault: lighthouse freeze");
    victim.frozen_until = sim_.scheduler.now() + duration;
  } else if (kind < 85) {
    sim_.note("fault: lighthouse partition");
    cut_off(victim, duration);
  }
  if (sim_.dice.percent(70)) {
    sim_.note("fault: a successor starts beside a live lighthouse");
    sim_.scheduler.after(sim_.dice.up_to(100ms), [this] { world_.start_lighthouse(); });
  }
}

// Cuts the victim off from all other nodes or from some, and in one direction or both.
void Chaos::cut_off(const Node& victim, Duration duration) {
  const std::uint32_t chance = sim_.dice.percent(40) ? 100 : 40;
  const std::uint32_t directions = 1 + sim_.dice.below(3);
  const auto maybe_cut = [&](const Node& other) {
    if (!other.alive || &other == &victim || !sim_.dice.percent(chance)) return;
    if ((directions & 1U) != 0) sim_.scheduler.cut(victim, other, duration);
    if ((directions & 2U) != 0) sim_.scheduler.cut(other, victim, duration);
  };
  std::ranges::for_each(sim_.members, maybe_cut);
  std::ranges::for_each(world_.lighthouses(), maybe_cut);
}

}  // namespace roost::sim
