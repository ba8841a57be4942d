// The faults, and the course of one run.

#include <algorithm>

#include "world.hpp"

namespace roost::sim {
namespace {

constexpr Duration longest_fault = 3s;
constexpr Duration time_to_recover = 35s;

}  // namespace

void World::run() {
  note(text("job: {}", program_.name));
  scheduler_.weather = {dice_.percent(50) ? dice_.below(30) : 0, dice_.below(20), dice_.below(15)};
  flips_ = dice_.percent(30);
  if (dice_.percent(15)) program_.end = program_.start_of_pass(1 + dice_.below(8));
  start_lighthouse();
  for (std::uint32_t replica = 0; replica < replicas_; ++replica) {
    scheduler_.after(dice_.up_to(200ms), [this, replica] { start_member(replica); });
  }
  scheduler_.after(dice_.up_to(1s), [this] { inject_fault(); });
  if (dice_.percent(4)) scheduler_.after(dice_.up_to(2s), [this] { restarts_ = false; });
  run_until(2s + dice_.up_to(12s), [this] { return has_ended(); });

  note("the faults stop");
  chaos_ = false;
  scheduler_.weather = {};
  run_until(longest_fault, [this] { return has_ended(); });
  if (recovers() && restarts_ && replicas_ > 1 && program_.end == UINT64_MAX) rejoin_calmly();
  if (!has_ended()) finish();
  if (stored_.view.ending) note("ended: " + quorum::describe(*stored_.view.ending));
}

// Whether all replicas train again. False if the job has ended instead.
bool World::recovers() {
  std::vector<std::uint64_t> before;
  before.reserve(members_.size());
  for (const MemberNode& node : members_) before.push_back(node.applied);
  const auto trains = [&](const auto& entry) {
    const MemberNode& node = *entry.second;
    const std::size_t index = node.member_id.incarnation - 1;
    return node.alive ? node.applied >= 6 + (index < before.size() ? before[index] : 0)
                      : !restarts_;
  };
  if (!run_until(time_to_recover + (restarts_ ? 0s : 2 * settings_.stall_timeout),
                 [&] { return has_ended() || std::ranges::all_of(current_, trains); })) {
    throw Violation(text("no progress: the job is at round {} and has {} of {} replicas",
                         referee_.newest().round, stored_.view.voters.size(), replicas_));
  }
  return !has_ended();
}

// Healing alone must cost nobody a voter, and no joiner its life.
void World::rejoin_calmly() {
  calm_ = true;
  crash(*current_.at(dice_.below(replicas_)));
  if (!recovers()) throw Violation("the job ended at the loss of one replica");
  calm_ = false;
  note("recovered, and healed once more");
}

void World::finish() {
  std::uint64_t line = 0;
  for (const MemberNode& node : members_) line = std::max(line, node.model.line);
  program_.end = std::min(program_.end, program_.start_of_pass((line / program_.loop.size()) + 2));
  const auto is_over = [this] {
    return has_ended() || (!restarts_ && std::ranges::none_of(members_, &Node::alive));
  };
  if (!run_until(time_to_recover + (2 * settings_.stall_timeout), is_over)) {
    throw Violation("the program has an end, and the job has none");
  }
}

bool World::run_until(Duration limit, const std::function<bool()>& done) {
  const Time deadline = scheduler_.now() + limit;
  while (!done() && scheduler_.now() < deadline) scheduler_.run_next();
  return done();
}

void World::inject_fault() {
  if (!chaos_) return;
  if (dice_.percent(65) && !current_.empty()) {
    MemberNode& victim = *std::next(current_.begin(), dice_.below(current_.size()))->second;
    dice_.percent(45) ? end_member(victim) : disturb_member(victim);
  } else if (stored_lighthouse_ != nullptr) {
    inject_lighthouse_fault(*stored_lighthouse_);
  }
  // Often in bursts, since most bugs need a second fault during the recovery from the first.
  scheduler_.after(dice_.up_to(dice_.percent(40) ? 30ms : 1500ms), [this] { inject_fault(); });
}

void World::end_member(MemberNode& victim) {
  // Mostly spare the last holder, or few runs would get far.
  const auto holders =
      std::ranges::count_if(members_, [&](const MemberNode& node) { return is_holder(node); });
  if (holders == 1 && is_holder(victim) && dice_.percent(70)) return;
  const std::uint32_t kind = dice_.below(100);
  if (kind < 65) {
    note("fault: member crash", victim);
    crash(victim);
  } else if (kind < 70) {
    note("fault: all voters crash");
    for (const quorum::Voter& voter : stored_.view.voters) crash(find(voter.member));
    // Those who have begun to replay cannot bootstrap the job again.
    const auto replays = [](const MemberNode& node) { return node.alive && node.started; };
    if (std::ranges::any_of(members_, replays) && dice_.percent(50)) restarts_ = false;
  } else if (kind < 80) {
    note("fault: a replacement starts beside a live member", victim);
    start_member(victim.member_id.replica);
  } else {
    note("fault: member is asked to leave", victim);
    victim.machine->ask_to_leave();
  }
}

void World::disturb_member(MemberNode& victim) {
  const Duration duration = dice_.up_to(longest_fault);
  const std::uint32_t kind = dice_.below(100);
  if (flips_ && dice_.percent(40)) {
    note("fault: a weight flips", victim);
    victim.model.flipped ^= std::uint64_t{1} << dice_.below(64);
  } else if (kind < 25) {
    note("fault: member freeze", victim);
    victim.frozen_until = scheduler_.now() + duration;
  } else if (kind < 40) {
    note("fault: trainer hang", victim);
    victim.stuck_until = scheduler_.now() + duration;
  } else if (kind < 50) {
    note("fault: one rank freezes", victim);
    victim.stuck_until = scheduler_.now() + duration;
    victim.machine->set_silent_rank(1);
    scheduler_.on(victim, duration, [&victim] { victim.machine->set_silent_rank(std::nullopt); });
  } else if (kind < 60 && victim.lighthouse != nullptr) {
    note("fault: connection reset", victim);
    victim.lighthouse->machine->on_disconnect(victim.member_id);
  } else {
    note("fault: member partition", victim);
    cut_off(victim, duration);
  }
}

void World::inject_lighthouse_fault(LighthouseNode& victim) {
  const Duration duration = dice_.up_to(longest_fault);
  const std::uint32_t kind = dice_.below(100);
  if (kind < 45) {
    note("fault: lighthouse crash");
    crash(victim);
    return;
  }
  if (kind < 65) {
    note("fault: lighthouse freeze");
    victim.frozen_until = scheduler_.now() + duration;
  } else if (kind < 85) {
    note("fault: lighthouse partition");
    cut_off(victim, duration);
  }
  if (dice_.percent(70)) {
    note("fault: a successor starts beside a live lighthouse");
    scheduler_.after(dice_.up_to(100ms), [this] { start_lighthouse(); });
  }
}

// From all other nodes or from some, and in one direction or both.
void World::cut_off(const Node& victim, Duration duration) {
  const std::uint32_t chance = dice_.percent(40) ? 100 : 40;
  const std::uint32_t directions = 1 + dice_.below(3);
  const auto maybe_cut = [&](const Node& other) {
    if (!other.alive || &other == &victim || !dice_.percent(chance)) return;
    if ((directions & 1U) != 0) scheduler_.cut(victim, other, duration);
    if ((directions & 2U) != 0) scheduler_.cut(other, victim, duration);
  };
  std::ranges::for_each(members_, maybe_cut);
  std::ranges::for_each(lighthouses_, maybe_cut);
}

}  // namespace roost::sim
