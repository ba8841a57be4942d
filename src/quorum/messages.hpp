#pragma once

// Members and the lighthouse exchange their whole state, at each change and as a heartbeat. So a
// message that is lost, repeated or late needs no handling beyond "the newest one counts".

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "quorum/view.hpp"

namespace roost::quorum {

struct JoinRequest {
  std::string name;  // If there is one, it is the same after a restart.
  std::vector<collective::Endpoint> ranks;
  std::vector<net::Address> heal_addresses;  // Where each rank hears from its donors.
  JobConfig config;
  std::uint64_t progress = 0;  // Of those who could bootstrap the job, the furthest does.
};

// How far a member without a vote is.
struct LearnerStatus {
  std::uint64_t transfer = 0;  // The newest that it has heard of.
  bool wants_transfer = true;  // It has no use for that one, and is ready for another.
  std::string error;           // If that one failed through no fault of its size.
  bool can_bootstrap = true;
  bool warm = false;        // It has been through the training code once.
  bool backlogged = false;  // Its buffer of updates is filling up.
  bool operator==(const LearnerStatus&) const = default;
};

// A donor could not get its snapshot to the learner, who may never have heard from it.
struct TransferFailure {
  std::uint64_t transfer = 0;
  std::string error;
  bool operator==(const TransferFailure&) const = default;
};

enum class Leaving : std::uint8_t { no, early, finished };
constexpr Leaving last_value(Leaving /*unused*/) { return Leaving::finished; }

// From a member.
struct Report {
  MemberId member;
  // The newest lighthouse that it knows of. It obeys no older one, and that is the fence.
  std::uint64_t term = 0;
  std::uint64_t sequence = 0;
  std::uint64_t epoch = 0;                  // 0 until it has a vote.
  std::optional<JoinRequest> join_request;  // Until it has a vote.
  LearnerStatus learner_status;             // Likewise.

  std::optional<CommitId> state;
  bool can_snapshot = false;  // A joiner could start from its trainer's state as it is.
  bool ready = false;         // It has done its part of the next round.
  bool idle = false;          // That part took no work, so it says nothing of how long others need.
  bool deadline_suspended = false;  // It runs something that has no deadline.
  // Its vote: it holds the sum for the next round, and keeps it until the lighthouse decides.
  bool holds_result = false;
  std::uint64_t digest = 0;           // Of the weights that it votes with.
  bool digest_mismatch = false;       // Another voter's part of the sum came with another digest.
  std::vector<MemberId> unreachable;  // Those that it could not exchange data with.
  std::string link_error;             // Why not, for the first of them.
  std::vector<TransferFailure> failed_transfers;
  bool preparing = false;  // A state transfer that began now would hold up its training.
  std::optional<std::uint32_t> silent_rank;
  Leaving leaving = Leaving::no;
};

// Each donor sends the learner its stripe of the state at the next point where a joiner can start,
// and then of each round's result. TransferScheduler are not stored, and end with their lighthouse.
struct StateTransfer {
  std::uint64_t id = 0;  // Rises, also from one lighthouse to the next.
  MemberId learner;
  std::vector<net::Address> heal_addresses;
  std::vector<MemberId> donors;
};

struct JobStatus {
  std::uint64_t epoch = 0;
  CommitId committed;
  std::shared_ptr<const View> view;      // For a voter that lacks it.
  std::vector<StateTransfer> transfers;  // Those that the member has a part in.
  bool bootstrapping = false;
  bool hold = false;           // Begin no further step, so that a learner can catch up.
  bool learner_waits = false;  // For a state transfer, which donors may prepare for.
};

struct Dismissal {
  Reason reason = Reason::evicted;
  std::string detail;
};

// From the lighthouse. With neither orders nor a dismissal, it only fences and shows life.
struct Directive {
  std::uint64_t term = 0;
  std::uint64_t sequence = 0;
  std::uint32_t heartbeat_ms = 0;
  std::uint64_t silence_ms = 0;
  std::optional<JobStatus> status;
  std::optional<Dismissal> dismissal;
};

}  // namespace roost::quorum
