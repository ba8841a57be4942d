#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "quorum/lighthouse.hpp"
#include "quorum/member.hpp"
#include "referee.hpp"

namespace roost::sim {

// One process that runs the shipping Lighthouse.
struct LighthouseNode : Node {
  std::unique_ptr<quorum::Lighthouse> machine;
  std::uint64_t store_version = 0;
  bool has_led = false;
};

// A snapshot, or the update that leads to `state`.
struct Payload {
  quorum::CommitId state;
  Model model;
  quorum::Attempt attempt;
  Time due;  // It cannot be read before this.
};

// What a learner has read of its state transfer.
struct Receiver {
  quorum::StateTransfer transfer;
  std::size_t fetched = 0;
  std::deque<Payload> buffer;
  std::optional<std::string> failure;
};

// One incarnation of a replica: the shipping Member, and the state of a stand-in for its trainer.
struct MemberNode : Node {
  quorum::MemberId member_id;
  std::unique_ptr<quorum::Member> machine;
  LighthouseNode* lighthouse = nullptr;
  Time heard;

  Model model;
  quorum::CommitId commit_id;  // The state that the model is in.
  bool asks = true;            // It is taking tasks instead of running its program.
  bool started = false;        // It has had its first Proceed.
  bool busy = false;
  Time stuck_until;  // The trainer hangs until then, while heartbeats go on.
  bool warm = false;
  bool slow = false;      // It is slow at loading and replaying.
  bool has_work = false;  // It was a voter in the last round.
  bool has_left = false;
  std::uint64_t applied = 0;

  std::vector<std::uint32_t> computed;
  bool weights_hashed = false;
  std::uint64_t entered_in = 0;           // The epoch in which it passed its last entry point.
  quorum::Attempt reached;                // Its newest all-reduce.
  bool blocked = false;                   // It is waiting in that all-reduce.
  std::optional<quorum::Attempt> result;  // The attempt whose sum it holds.

  Receiver receiver;
  Payload received;
};

}  // namespace roost::sim
