#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "context.hpp"

namespace roost::sim {

// Stands in for the data that moves between trainers: all-reduces, snapshots and updates.
class Links {
 public:
  // `wake` lets a member react to data that has arrived.
  Links(Context& sim, MemberCallback wake)
      : sim_(sim), wake_(std::move(wake)), buffer_size_(4 + sim.dice.below(12)) {}

  // Begins a round's all-reduce, or one outside a round. Each blocks the member.
  void reduce(MemberNode& node, const quorum::Attempt& attempt);
  void average(MemberNode& node);
  void unblock(MemberNode& node);

  // These two are for a donor.
  void send_snapshot(MemberNode& node, const std::vector<quorum::StateTransfer>& transfers);
  void publish(MemberNode& node, Payload payload);
  // These two are for a learner. receive() returns false if it has to wait.
  bool receive(MemberNode& node, const quorum::StateTransfer& transfer);
  void fill_receiver(MemberNode& node);

 private:
  void finish_reduce(MemberNode& node, const quorum::Attempt& attempt);
  std::optional<Payload> fetch(MemberNode& node);

  Context& sim_;
  MemberCallback wake_;
  std::size_t buffer_size_;  // How many updates a learner can buffer.
  // What has been sent so far, by transfer and donor.
  std::map<std::pair<std::uint64_t, quorum::MemberId>, std::vector<Payload>> feeds_;
};

}  // namespace roost::sim
