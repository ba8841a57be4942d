// Stand-ins for the trainers and their data links. They do what a Participant and its Python do,
// with symbols in place of tensors.

#include <algorithm>

#include "base/overloaded.hpp"
#include "base/text.hpp"
#include "world.hpp"

namespace roost::sim {

namespace task = quorum::task;

void World::work(MemberNode& node) {
  quorum::Member& member = *node.machine;
  if (node.blocked_in_epoch && (node.blocked_in_epoch != member.epoch() || member.dismissed())) {
    node.blocked_in_epoch.reset();
    note("a blocked call was aborted");
  }
  if (!node.alive || node.busy || node.blocked_in_epoch || scheduler_.now() < node.stuck_until) {
    return;
  }
  if (!node.weights_mark) node.weights_mark = member.state();

  std::visit(
      Overloaded{[](const task::Wait&) {}, [&](const task::Heal& wanted) { heal(node, wanted); },
                 [&](const task::Offer&) {
                   occupy(node, 2ms, [this, &node] {
                     node.offer_key = dice_.any();
                     node.machine->offered({"", *node.offer_key, 0});
                   });
                 },
                 [&](const task::Compute& wanted) {
                   occupy(node, 20ms, [&node, share = wanted.share] {
                     node.partial_sum.push_back({share, node.weights});
                     node.machine->computed(share);
                   });
                 },
                 [&](const task::Reduce& wanted) { reduce(node, wanted); },
                 [&](const task::Apply& wanted) { apply(node, wanted); },
                 [&](const quorum::Dismissal&) { crash(node); }},
      member.next_task());
}

void World::occupy(MemberNode& node, Duration duration, Scheduler::Action then) {
  node.busy = true;
  scheduler_.on(node, dice_.up_to(duration), [this, &node, then = std::move(then)] {
    node.busy = false;
    then();
    flush(node);
  });
}

void World::heal(MemberNode& node, const task::Heal& task) {
  node.blocked_in_epoch = task.epoch;
  scheduler_.on(node, dice_.up_to(60ms), [this, &node, task] {
    if (node.blocked_in_epoch != task.epoch) return;
    node.blocked_in_epoch.reset();
    const MemberNode& donor = *find(task.donor.member);
    if (donor.alive && scheduler_.reaches(donor, node) && scheduler_.now() >= donor.frozen_until &&
        donor.offer_key == task.donor.snapshot.key) {
      // A snapshot aliases the live weights, so these are whatever the donor has now.
      node.weights = donor.weights;
      occupy(node, 10ms, [this, &node, epoch = task.epoch] {
        node.machine->healed(epoch);
        if (node.machine->state()) note("healed", text("replica {}", node.member_id.replica));
      });
    } else {
      node.machine->unreachable(task.epoch, task.donor.member, {});
    }
    flush(node);
  });
}

void World::reduce(MemberNode& node, const task::Reduce& task) {
  node.blocked_in_epoch = task.attempt.epoch;
  auto& parts = contributions_[task.attempt];
  if (!parts.emplace(task.rank, node.partial_sum).second) {
    throw Violation("a member reduced twice in one attempt");
  }
  if (parts.size() < task.view->seats.size()) return;

  Sum sum{task.attempt, {}};
  for (const auto& [rank, part] : parts) {
    sum.gradients.insert(sum.gradients.end(), part.begin(), part.end());
  }
  // Each gets the result at a time of its own, so a fault can leave only some with it.
  for (const quorum::Seat& seat : task.view->seats) {
    MemberNode& receiver = *find(seat.member);
    scheduler_.on(receiver, dice_.up_to(15ms),
                  [this, &receiver, task, sum] { finish_reduce(receiver, task, sum); });
  }
}

void World::finish_reduce(MemberNode& node, const task::Reduce& task, const Sum& sum) {
  if (node.blocked_in_epoch != task.attempt.epoch) return;
  const auto lost = std::ranges::find_if(task.view->seats, [&](const quorum::Seat& seat) {
    const MemberNode& peer = *find(seat.member);
    return !scheduler_.reaches(peer, node) || (!peer.alive && dice_.percent(50));
  });
  if (lost == task.view->seats.end()) {
    node.blocked_in_epoch.reset();
    node.result = sum;
    node.machine->reduced(task.attempt);
  } else if (dice_.percent(80)) {  // Otherwise the data vanishes without an error.
    node.machine->unreachable(task.attempt.epoch, lost->member, {});
  }
  flush(node);
}

void World::apply(MemberNode& node, const task::Apply& task) {
  node.offer_key.reset();
  node.partial_sum.clear();
  node.weights = referee_.on_apply(task, node.weights, node.result);
  node.weights_mark = task.state;
  node.machine->applied();
  note("applied", text("step {} on replica {}", task.state.step, node.member_id.replica));
  occupy(node, 5ms, [this, &node, step = task.state.step] {
    if (step < node.last_step) return;
    node.has_left = true;
    left_at_ = std::max(left_at_, step);
    node.machine->leave();
  });
}

}  // namespace roost::sim
