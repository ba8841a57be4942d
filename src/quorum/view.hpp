#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "collective/protocol/endpoint.hpp"
#include "quorum/share_plan.hpp"

namespace roost::quorum {

constexpr std::uint32_t max_shares = 1U << 16;

struct MemberId {
  std::uint32_t replica = 0;
  std::uint64_t incarnation = 0;  // Rises at each restart, so a newer one proves the older gone.
  auto operator<=>(const MemberId&) const = default;
};

// Names a state of training by the commits that led to it. A *round* is what one commit decides: a
// step, a sync, or the result of a function that one replica ran.
struct CommitId {
  std::uint64_t round = 0;
  std::uint64_t history = 0;

  static CommitId genesis(std::uint64_t epoch);
  // The state after the next round, as it was attempted in `epoch`.
  CommitId next(std::uint64_t epoch) const;
  bool operator==(const CommitId&) const = default;
};

// Something that decides the bits, and must be the same on all members.
struct Setting {
  std::string name;
  std::string value;
  bool operator==(const Setting&) const = default;
};

// What all members of a job have in common.
struct JobConfig {
  std::uint32_t shares = 0;
  bool elastic = false;  // A member's shares are lost with it, rather than dealt to the others.
  bool replays = true;   // A joiner can catch up. Otherwise the others wait for it.
  bool striped = true;   // All members have the same state, so each can donate a part.
  std::vector<Setting> settings;
};

// Why a member is out, or why the job is.
enum class Reason : std::uint8_t {
  died,
  left,
  disconnected,
  silent,
  hung,
  cut_off,   // Its links to other members keep failing.
  diverged,  // Its weights are not the majority's.
  evicted,   // For one of the above, no longer known.
  mismatch,  // Its settings are not the job's.
  lost_track,
  no_lighthouse,
  no_majority,
  state_lost,
  too_few_replicas,
  job_over,
};
constexpr Reason last_value(Reason /*unused*/) { return Reason::job_over; }

// Says what happened and, where there is one, the remedy.
std::string describe(Reason reason);

struct Removal {
  MemberId member;
  Reason reason = Reason::evicted;
  std::string detail;
};

// Every voter holds the view's base or a later state: a joiner gets one only once it has caught up.
struct Voter {
  MemberId member;
  std::string name;
  std::vector<collective::Endpoint> ranks;
  std::uint64_t since = 0;   // The epoch from which it has been a member without a break.
  std::uint64_t joined = 0;  // The round of that epoch's base.
  ShareList first_shares;    // For the round after the base, which an earlier view may have begun.
};

// A membership. It is stored before any member sees it. Commits are not stored: each needs the vote
// of every voter, so any one member can tell a successor how far the view got.
struct View {
  std::uint64_t epoch = 0;    // 0 before the job has begun.
  CommitId base;              // The newest state when the view began.
  std::vector<Voter> voters;  // In the order of their replicas.
  JobConfig config;
  std::uint32_t full_size = 0;  // An elastic voter has the shares that it would among this many.

  bool bootstrapping = false;  // The only voter's own state is the base, and it teaches the others.
  bool lost = false;      // Committed state was lost, so a bootstrap source needs a checkpoint.
  bool paused = false;    // There are too few voters to train.
  bool finished = false;  // A member came to the program's end, holding the base.
  std::vector<Removal> removed;  // Since the view before.
  // Stored like any decision, so that a lighthouse that was replaced cannot end the job.
  std::optional<Reason> ending;

  std::optional<std::size_t> index_of(const MemberId& member) const;
  ShareList shares_of(std::size_t index, std::uint64_t round) const;
  ShareList even_shares(std::size_t index) const;
  // Whether a voter is new in that round, so that the weights must be compared in full.
  bool needs_full_hash(std::uint64_t round) const;
};

// What the view store holds.
struct ViewRecord {
  std::uint64_t term = 0;  // Rises with each lighthouse.
  View view;
};

}  // namespace roost::quorum
