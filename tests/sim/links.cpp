// Stand-ins for the data between trainers: all-reduces, snapshots and updates.

#include <algorithm>

#include "base/hash.hpp"
#include "world.hpp"

namespace roost::sim {
namespace {

constexpr std::uint64_t sampled_bits = 0xffff'ffff;

bool has_lesson(const MemberNode& node, std::uint64_t lesson) {
  return node.alive && !node.machine->dismissal() &&
         std::ranges::count(node.machine->lessons(), lesson) > 0;
}

std::uint64_t bits_of_stripe(std::size_t stripe, std::size_t stripes) {
  std::uint64_t bits = 0;
  for (std::size_t bit = stripe; bit < 64; bit += stripes) bits |= std::uint64_t{1} << bit;
  return bits;
}

}  // namespace

void World::reduce(MemberNode& node, const quorum::Attempt& attempt) {
  node.reached = attempt;
  node.blocked = true;
  const quorum::View& view = *node.machine->view();
  const bool in_full =
      program_.hashes_all(node.model.line) || (node.audited && view.audits(attempt.round));
  const std::uint64_t digest =
      (node.model.weights ^ node.model.flipped) & (in_full ? UINT64_MAX : sampled_bits);
  const auto& parts =
      referee_.on_part(attempt, {node.member_id, node.model, node.computed, digest});
  if (parts.size() < view.seats.size()) return;
  // Each gets the result at a time of its own, so a fault can leave only some with it.
  for (const Part& part : parts) {
    MemberNode& receiver = find(part.member);
    scheduler_.on(receiver, dice_.up_to(15ms),
                  [this, &receiver, attempt] { finish_reduce(receiver, attempt); });
  }
}

void World::finish_reduce(MemberNode& node, const quorum::Attempt& attempt) {
  if (!node.blocked || node.reached != attempt) return;
  const std::vector<Part>& parts = referee_.parts_of(attempt);
  const auto lost = std::ranges::find_if(parts, [&](const Part& part) {
    const MemberNode& peer = find(part.member);
    return !scheduler_.reaches(peer, node) || (!peer.alive && dice_.percent(50));
  });
  if (lost == parts.end()) {
    const std::uint64_t digest = std::ranges::find(parts, node.member_id, &Part::member)->digest;
    const bool contested =
        std::ranges::any_of(parts, [&](const Part& part) { return part.digest != digest; });
    if (contested) note("a vote was contested", node);
    node.blocked = false;
    node.result = attempt;
    node.machine->reduced(attempt, digest, contested);
  } else if (dice_.percent(80)) {  // Otherwise the data vanishes without an error.
    node.machine->unreachable(attempt.epoch, lost->member, {});
  }
  flush(node);
}

void World::average(MemberNode& node) {
  ++node.model.line;
  if (node.entered_in != node.machine->epoch()) return;
  node.reached = {node.entered_in, node.mark.round + 1, 0};
  node.blocked = true;
  node.machine->set_blocked(true);
  for (const quorum::Seat& seat : node.machine->view()->seats) {
    MemberNode& peer = find(seat.member);
    scheduler_.on(peer, dice_.up_to(5ms), [this, &peer] { flush(peer); });
  }
}

// Any all-reduce ends with its view. One outside a round also ends once all have come or passed.
void World::unblock(MemberNode& node) {
  if (!node.blocked) return;
  quorum::Member& member = *node.machine;
  const bool in_round = node.reached.operation == quorum::Attempt::closing;
  const auto has_come = [&](const quorum::Seat& seat) {
    const MemberNode& peer = find(seat.member);
    return peer.reached >= node.reached && scheduler_.reaches(peer, node);
  };
  if (node.reached.epoch != member.epoch() || member.dismissal() ||
      (!in_round && std::ranges::all_of(member.view()->seats, has_come))) {
    node.blocked = false;
    if (!in_round) member.set_blocked(false);
  }
}

void World::offer(MemberNode& node, const std::vector<quorum::Lesson>& lessons) {
  // A trainer that keeps its state offers that of its entry, although it may have gone on.
  Model model = node.model;
  while (node.started && program_.at(model.line) != Op::entry) --model.line;
  for (const quorum::Lesson& lesson : lessons) {
    MemberNode& learner = find(lesson.learner);
    if (!scheduler_.reaches(node, learner)) {
      note("a donor could not dial", node);
      node.machine->undelivered({lesson.id, "no route"});
      continue;
    }
    const Duration transfer = dice_.up_to(dice_.percent(20) ? 400ms : 20ms);
    feeds_[{lesson.id, node.member_id}] = {{node.mark, model, {}, scheduler_.now() + transfer}};
    scheduler_.on(learner, transfer, [this, &learner] { flush(learner); });
  }
  occupy(node, 2ms, [&node, lessons] { node.machine->offered(lessons); });
}

void World::publish(MemberNode& node, Shipment shipment) {
  for (const std::uint64_t lesson : node.machine->lessons()) {
    const auto feed = feeds_.find({lesson, node.member_id});
    if (feed == feeds_.end()) continue;
    shipment.due = scheduler_.now() + dice_.up_to(5ms);
    feed->second.push_back(shipment);
  }
}

bool World::follow(MemberNode& node, const quorum::Lesson& lesson) {
  Intake& intake = node.intake;
  if (intake.lesson.id != lesson.id) intake = {.lesson = lesson};
  fill_intake(node);
  if (!intake.buffer.empty()) {
    node.received = intake.buffer.front();
    intake.buffer.pop_front();
    node.machine->received(lesson.id, node.received.state);
    return true;
  }
  if (intake.failure) node.machine->lesson_failed(lesson.id, *intake.failure);
  return intake.failure.has_value();
}

void World::fill_intake(MemberNode& node) {
  Intake& intake = node.intake;
  if (node.machine->view() || !has_lesson(node, intake.lesson.id)) return;
  while (!intake.failure) {
    const std::optional<Shipment> shipment = fetch(node);
    if (!shipment) return;
    ++intake.fetched;
    intake.buffer.push_back(*shipment);
    if (intake.buffer.size() == (buffer_size_ / 2) + 1) {
      note("a buffer was crowded", node);
      node.machine->set_crowded(true);
    } else if (intake.buffer.size() > buffer_size_) {
      note("a buffer overflowed", node);
      intake.buffer.resize(1);
      intake.failure = "";
    }
  }
}

// The next shipment, if each donor's stripe of it can be read.
std::optional<Shipment> World::fetch(MemberNode& node) {
  Intake& intake = node.intake;
  const auto& donors = intake.lesson.donors;
  std::vector<Shipment> stripes;
  for (const quorum::MemberId& id : donors) {
    const MemberNode& donor = find(id);
    const auto feed = feeds_.find({intake.lesson.id, id});
    if (feed == feeds_.end()) continue;
    const bool reachable = scheduler_.reaches(donor, node);
    if (reachable ? !has_lesson(donor, intake.lesson.id) : dice_.percent(10)) {
      note("a learner lost a donor", node);
      intake.failure = "a donor has hung up";
      return std::nullopt;
    }
    if (reachable && intake.fetched < feed->second.size() &&
        scheduler_.now() >= std::max(feed->second[intake.fetched].due, donor.frozen_until)) {
      stripes.push_back(feed->second[intake.fetched]);
    }
  }
  if (stripes.size() < donors.size()) return std::nullopt;
  Shipment whole = stripes.front();
  whole.model.flipped = 0;
  for (std::size_t index = 0; index < stripes.size(); ++index) {
    if (stripes[index].state != whole.state || stripes[index].model.line != whole.model.line) {
      throw Violation("the donors of one lesson offered different states");
    }
    whole.model.flipped |= stripes[index].model.flipped & bits_of_stripe(index, stripes.size());
  }
  return whole;
}

}  // namespace roost::sim
