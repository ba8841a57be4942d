// The faults, and the course of one run.

#include <algorithm>

#include "base/text.hpp"
#include "world.hpp"

namespace roost::sim {
namespace {

constexpr Duration longest_fault = 3s;
constexpr Duration time_to_recover = 30s;

}  // namespace

void World::run() {
  scheduler_.weather = {dice_.percent(50) ? dice_.below(30) : 0, dice_.below(20), dice_.below(15)};
  start_lighthouse();
  for (std::uint32_t replica = 0; replica < replicas_; ++replica) {
    scheduler_.after(dice_.up_to(200ms), [this, replica] { start_member(replica); });
  }
  scheduler_.after(dice_.up_to(500ms), [this] { inject_fault(); });
  const auto ended = [this] { return stored_.view.ending.has_value(); };
  run_until(2s + dice_.up_to(15s), ended);

  note("the faults stop");
  chaos_ = false;
  scheduler_.weather = {};
  run_until(longest_fault, ended);
  const std::uint64_t goal = referee_.newest_step() + 5;
  const auto all_train = [&] {
    return std::ranges::all_of(current_, [&](const auto& entry) {
      const MemberNode& node = *entry.second;
      return node.alive && node.weights_mark && node.weights_mark->step >= goal;
    });
  };
  if (!run_until(time_to_recover, [&] { return ended() || all_train(); })) {
    throw Violation(text(
        "no progress: {} s after the faults, the job is at step {} and has {} of "
        "{} replicas",
        in_seconds(time_to_recover), referee_.newest_step(), stored_.view.seats.size(), replicas_));
  }
  if (ended()) {
    note("ended: " + quorum::describe(stored_.view.ending.value()));
    return;
  }

  restarts_ = false;
  for (MemberNode& node : members_) node.last_step = referee_.newest_step() + 2;
  if (!run_until(time_to_recover, ended) || stored_.view.ending != quorum::Reason::job_over) {
    throw Violation("every member left, and the job was not called finished");
  }
  note("recovered, and finished");
}

bool World::run_until(Duration limit, const std::function<bool()>& done) {
  const Time deadline = scheduler_.now() + limit;
  while (!done() && scheduler_.now() < deadline) scheduler_.run_next();
  return done();
}

void World::inject_fault() {
  if (!chaos_) return;
  if (dice_.percent(60) && !current_.empty()) {
    inject_member_fault(*std::next(current_.begin(), dice_.below(current_.size()))->second);
  } else if (stored_lighthouse_ != nullptr) {
    inject_lighthouse_fault(*stored_lighthouse_);
  }
  // Often in bursts, since most bugs need a second fault during the recovery from the first.
  scheduler_.after(dice_.up_to(dice_.percent(40) ? 30ms : 1200ms), [this] { inject_fault(); });
}

void World::inject_member_fault(MemberNode& victim) {
  const Duration duration = dice_.up_to(longest_fault);
  const std::string who =
      text("(replica {}, {:.2f} s)", victim.member_id.replica, in_seconds(duration));
  // Mostly spare the last holder, or few runs would get far.
  const auto holders =
      std::ranges::count_if(members_, [&](const MemberNode& node) { return holds_newest(node); });
  const bool may_end =
      holders > 1 || !holds_newest(victim) || referee_.newest_step() == 0 || dice_.percent(10);
  const std::uint32_t kind = dice_.below(100);
  if (kind < 35 && may_end) {
    note("fault: member crash", who);
    crash(victim);
  } else if (kind < 40 && may_end) {
    note("fault: a replacement starts beside a live member", who);
    start_member(victim.member_id.replica);
  } else if (kind < 45 && may_end) {
    note("fault: member leaves", who);
    victim.last_step = 0;
  } else if (kind < 60) {
    note("fault: member freeze", who);
    victim.frozen_until = scheduler_.now() + duration;
  } else if (kind < 68) {
    note("fault: trainer hang", who);
    victim.stuck_until = scheduler_.now() + duration;
  } else if (kind < 75 && victim.lighthouse != nullptr) {
    note("fault: connection reset", who);
    victim.lighthouse->machine->on_disconnect(victim.member_id);
  } else {
    note("fault: member partition", who);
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
