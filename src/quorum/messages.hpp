#pragma once

// The messages between the members and the lighthouse. Each carries its sender's whole state, and
// is sent at each change and as a heartbeat. So a message that is lost, repeated or late needs no
// handling, other than that the newest one counts.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "quorum/view.hpp"

namespace roost::quorum {

// What a learner tells the lighthouse about itself.
struct JoinRequest {
  std::string name;  // It is optional, and stays the same across restarts.
  std::vector<collective::Endpoint> ranks;
  std::vector<net::Address> heal_addresses;  // Where each rank listens for its donors.
  JobConfig config;
  // Of the possible bootstrap sources, the one with the most progress is chosen.
  std::uint64_t progress = 0;
};

// How far a learner is with catching up.
struct LearnerStatus {
  std::uint64_t transfer = 0;  // The id of the newest transfer that it has heard of.
  bool wants_transfer = true;  // It has no more use for that transfer, and is ready for another.
  std::string error;           // Why that transfer failed. It is empty if the buffer overflowed.
  bool can_bootstrap = true;
  bool warm = false;        // It has run the training code once, so any compiling is done.
  bool backlogged = false;  // Its buffer of updates is filling up.
  bool operator==(const LearnerStatus&) const = default;
};

// A donor could not deliver its snapshot. The learner may never have heard from that donor.
struct TransferFailure {
  std::uint64_t transfer = 0;
  std::string error;
  bool operator==(const TransferFailure&) const = default;
};

enum class Leaving : std::uint8_t { no, early, finished };
constexpr Leaving last_value(Leaving /*unused*/) { return Leaving::finished; }

// The message from a member to the lighthouse.
struct Report {
  MemberId member;
  // The term of the newest lighthouse that it knows of. It ignores older ones, which fences them.
  std::uint64_t term = 0;
  std::uint64_t sequence = 0;
  std::uint64_t epoch = 0;                  // The epoch of its view. It is 0 for a learner.
  std::optional<JoinRequest> join_request;  // Only a learner sends this.
  LearnerStatus learner_status;             // It has a meaning only for a learner.

  std::optional<CommitId> state;
  bool can_snapshot = false;  // A learner could start from its trainer's current state.
  bool ready = false;         // It has computed its part of the next round.
  // That part took no work, so it says nothing about how long the other voters need.
  bool idle = false;
  bool deadline_suspended = false;  // It runs something that may take any time, such as a `once`.
  // This is its vote. It holds the next round's sum, and keeps it until the lighthouse decides.
  bool holds_result = false;
  std::uint64_t digest = 0;      // A digest of the weights that it votes with.
  bool digest_mismatch = false;  // Another voter's part of the sum came with a different digest.
  std::vector<MemberId> unreachable;  // The voters that it could not exchange data with.
  std::string link_error;             // The error for the first of them.
  std::vector<TransferFailure> failed_transfers;
  bool preparing = false;  // A transfer that began now would delay its training.
  std::optional<std::uint32_t> silent_rank;
  Leaving leaving = Leaving::no;
};

constexpr std::size_t max_donors = 8;

// An order for the donors to bring a learner up to date. At its next entry point each donor sends
// its stripe of the state, and from then on its stripe of each round's sum.
struct StateTransfer {
  std::uint64_t id = 0;  // The ids rise, also from one lighthouse to the next.
  MemberId learner;
  std::vector<net::Address> heal_addresses;
  std::vector<MemberId> donors;
};

struct JobStatus {
  std::uint64_t epoch = 0;
  CommitId committed;
  // A voter that lacks the view gets the updates that lead to it, or else all of it.
  std::vector<std::shared_ptr<const ViewUpdate>> updates;
  std::shared_ptr<const View> view;
  std::vector<StateTransfer> transfers;  // The transfers that this member has a part in.
  bool bootstrapping = false;
  bool hold = false;           // Begin no further step, so that a learner can catch up.
  bool learner_waits = false;  // A learner wants a transfer, which this voter is to prepare for.
};

// Returns the view that a status announces to a member that has `own`, if it is news.
std::shared_ptr<const View> announced_view(const JobStatus& status,
                                           std::shared_ptr<const View> own);

// The member is out of the job, or the job has ended.
struct Dismissal {
  Reason reason = Reason::evicted;
  std::string detail;
};

// The message from the lighthouse to a member. If it has neither a status nor a dismissal, it only
// fences the member and serves as a heartbeat.
struct Directive {
  std::uint64_t term = 0;
  std::uint64_t sequence = 0;
  std::uint32_t heartbeat_ms = 0;
  std::uint64_t silence_ms = 0;
  std::optional<JobStatus> status;
  std::optional<Dismissal> dismissal;
};

}  // namespace roost::quorum
