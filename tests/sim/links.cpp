#include "links.hpp"

#include <algorithm>

#include "base/hash.hpp"

namespace roost::sim {
namespace {

constexpr std::uint64_t sampled_bits = 0xffff'ffff;

bool has_transfer(const MemberNode& node, std::uint64_t transfer) {
  return node.alive && !node.machine->dismissal() &&
         std::ranges::count(node.machine->transfers(), transfer) > 0;
}

std::uint64_t bits_of_stripe(std::size_t stripe, std::size_t stripes) {
  std::uint64_t bits = 0;
  for (std::size_t bit = stripe; bit < 64; bit += stripes) bits |= std::uint64_t{1} << bit;
  return bits;
}

}  // namespace

void Links::reduce(MemberNode& node, const quorum::Attempt& attempt) {
  node.reached = attempt;
  node.blocked = true;
  const quorum::View& view = *node.machine->view();
  const bool in_full = sim_.program.hashes_all(node.model.line) ||
                       (node.weights_hashed && view.needs_full_hash(attempt.round));
  const std::uint64_t digest =
      (node.model.weights ^ node.model.flipped) & (in_full ? UINT64_MAX : sampled_bits);
  const auto& parts =
      sim_.referee.on_part(attempt, {node.member_id, node.model, node.computed, digest});
  if (parts.size() < view.voters.size()) return;
  // Each gets the result at a time of its own, so a fault can leave only some with it.
  for (const Part& part : parts) {
    MemberNode& receiver = sim_.find(part.member);
    sim_.scheduler.on(receiver, sim_.dice.up_to(15ms),
                      [this, &receiver, attempt] { finish_reduce(receiver, attempt); });
  }
}

void Links::finish_reduce(MemberNode& node, const quorum::Attempt& attempt) {
  if (!node.blocked || node.reached != attempt) return;
  const std::vector<Part>& parts = sim_.referee.parts_of(attempt);
  const auto lost = std::ranges::find_if(parts, [&](const Part& part) {
    const MemberNode& peer = sim_.find(part.member);
    return !sim_.scheduler.reaches(peer, node) || (!peer.alive && sim_.dice.percent(50));
  });
  if (lost == parts.end()) {
    const std::uint64_t digest = std::ranges::find(parts, node.member_id, &Part::member)->digest;
    const bool digest_mismatch =
        std::ranges::any_of(parts, [&](const Part& part) { return part.digest != digest; });
    if (digest_mismatch) sim_.note("the digests of a round differed", node);
    node.blocked = false;
    node.result = attempt;
    node.machine->reduced(attempt, digest, digest_mismatch);
  } else if (sim_.dice.percent(80)) {  // Otherwise the data vanishes without an error.
    node.machine->unreachable(attempt.epoch, lost->member, {});
  }
  wake_(node);
}

void Links::average(MemberNode& node) {
  ++node.model.line;
  if (node.entered_in != node.machine->epoch()) return;
  node.reached = {node.entered_in, node.commit_id.round + 1, 0};
  node.blocked = true;
  node.machine->set_blocked(true);
  for (const quorum::Voter& voter : node.machine->view()->voters) {
    MemberNode& peer = sim_.find(voter.member);
    sim_.scheduler.on(peer, sim_.dice.up_to(5ms), [this, &peer] { wake_(peer); });
  }
}

// Any all-reduce ends with its view. One outside a round also ends once all have come or passed.
void Links::unblock(MemberNode& node) {
  if (!node.blocked) return;
  quorum::Member& member = *node.machine;
  const bool in_round = node.reached.operation == quorum::Attempt::closing;
  const auto has_come = [&](const quorum::Voter& voter) {
    const MemberNode& peer = sim_.find(voter.member);
    return peer.reached >= node.reached && sim_.scheduler.reaches(peer, node);
  };
  if (node.reached.epoch != member.epoch() || member.dismissal() ||
      (!in_round && std::ranges::all_of(member.view()->voters, has_come))) {
    node.blocked = false;
    if (!in_round) member.set_blocked(false);
  }
}

void Links::send_snapshot(MemberNode& node, const std::vector<quorum::StateTransfer>& transfers) {
  for (const quorum::StateTransfer& transfer : transfers) {
    MemberNode& learner = sim_.find(transfer.learner);
    if (!sim_.scheduler.reaches(node, learner)) {
      sim_.note("a donor could not dial", node);
      node.machine->transfer_undelivered({transfer.id, "no route"});
      continue;
    }
    const Duration delay = sim_.dice.up_to(sim_.dice.percent(20) ? 400ms : 20ms);
    feeds_[{transfer.id, node.member_id}] = {
        {node.commit_id, node.model, {}, sim_.scheduler.now() + delay}};
    sim_.scheduler.on(learner, delay, [this, &learner] { wake_(learner); });
  }
}

void Links::publish(MemberNode& node, Payload payload) {
  for (const std::uint64_t transfer : node.machine->transfers()) {
    const auto feed = feeds_.find({transfer, node.member_id});
    if (feed == feeds_.end()) continue;
    payload.due = sim_.scheduler.now() + sim_.dice.up_to(5ms);
    feed->second.push_back(payload);
  }
}

bool Links::receive(MemberNode& node, const quorum::StateTransfer& transfer) {
  Receiver& receiver = node.receiver;
  if (receiver.transfer.id != transfer.id) receiver = {.transfer = transfer};
  fill_receiver(node);
  if (!receiver.buffer.empty()) {
    node.received = receiver.buffer.front();
    receiver.buffer.pop_front();
    node.machine->received(transfer.id, node.received.state);
    return true;
  }
  if (receiver.failure) node.machine->transfer_failed(transfer.id, *receiver.failure);
  return receiver.failure.has_value();
}

void Links::fill_receiver(MemberNode& node) {
  Receiver& receiver = node.receiver;
  if (node.machine->view() || !has_transfer(node, receiver.transfer.id)) return;
  while (!receiver.failure) {
    const std::optional<Payload> payload = fetch(node);
    if (!payload) return;
    ++receiver.fetched;
    receiver.buffer.push_back(*payload);
    if (receiver.buffer.size() == (buffer_size_ / 2) + 1) {
      sim_.note("a buffer was backlogged", node);
      node.machine->set_backlogged(true);
    } else if (receiver.buffer.size() > buffer_size_) {
      sim_.note("a buffer overflowed", node);
      receiver.buffer.resize(1);
      receiver.failure = "";
    }
  }
}

// Returns the next payload, if each donor's stripe of it can be read.
std::optional<Payload> Links::fetch(MemberNode& node) {
  Receiver& receiver = node.receiver;
  const auto& donors = receiver.transfer.donors;
  std::vector<Payload> stripes;
  for (const quorum::MemberId& id : donors) {
    const MemberNode& donor = sim_.find(id);
    const auto feed = feeds_.find({receiver.transfer.id, id});
    if (feed == feeds_.end()) continue;
    const bool reachable = sim_.scheduler.reaches(donor, node);
    if (reachable ? !has_transfer(donor, receiver.transfer.id) : sim_.dice.percent(10)) {
      sim_.note("a learner lost a donor", node);
      receiver.failure = "a donor has hung up";
      return std::nullopt;
    }
    if (reachable && receiver.fetched < feed->second.size() &&
        sim_.scheduler.now() >= std::max(feed->second[receiver.fetched].due, donor.frozen_until)) {
      stripes.push_back(feed->second[receiver.fetched]);
    }
  }
  if (stripes.size() < donors.size()) return std::nullopt;
  Payload whole = stripes.front();
  whole.model.flipped = 0;
  for (std::size_t index = 0; index < stripes.size(); ++index) {
    if (stripes[index].state != whole.state || stripes[index].model.line != whole.model.line) {
      throw Violation("the donors of one state transfer sent different states");
    }
    whole.model.flipped |= stripes[index].model.flipped & bits_of_stripe(index, stripes.size());
  }
  return whole;
}

}  // namespace roost::sim
