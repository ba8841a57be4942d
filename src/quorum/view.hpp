#pragma once

// ViewRecord is stored as its fields in order. To change those, raise `record_format` in
// driver/view_store.cpp, and keep reading the earlier format.

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "collective/protocol/endpoint.hpp"
#include "quorum/commit_id.hpp"
#include "quorum/job_config.hpp"
#include "quorum/reason.hpp"
#include "quorum/share_plan.hpp"

namespace roost::quorum {

struct MemberId {
  std::uint32_t replica = 0;
  // It rises at each restart, so a newer incarnation proves that the older one is gone.
  std::uint64_t incarnation = 0;
  auto operator<=>(const MemberId&) const = default;
};

struct Removal {
  MemberId member;
  Reason reason = Reason::evicted;
  std::string detail;
};

// A member whose vote every commit needs. It always holds the view's base or a later state, because
// a learner is admitted only once it has caught up.
struct Voter {
  MemberId member;
  std::string name;
  std::vector<collective::Endpoint> ranks;
  std::uint64_t since = 0;   // The epoch in which it was admitted.
  std::uint64_t joined = 0;  // The round of that epoch's base.
  // Its shares in the round after the base, which may have begun in an earlier view.
  ShareList first_shares;
};

// One membership of the job. It is stored before any member sees it.
struct View {
  std::uint64_t epoch = 0;    // Numbers the views. It is 0 before the job has begun.
  CommitId base;              // The newest state when the view began.
  std::vector<Voter> voters;  // They are in the order of their replicas.
  JobConfig config;
  // In an elastic job, each voter gets the shares that it would get among at least this many.
  std::uint32_t full_size = 0;

  bool bootstrapping = false;    // The only voter's state is the base, and the learners copy it.
  bool lost = false;             // Committed state was lost, so a bootstrap needs a checkpoint.
  bool paused = false;           // There are too few voters to train.
  bool finished = false;         // A member reached the end of the program while holding the base.
  std::vector<Removal> removed;  // The voters of the previous view that this one leaves out.
  // The end is stored like any decision, so that a replaced lighthouse cannot end the job.
  std::optional<Reason> ending;

  // Tells whether the voters are waiting for learners instead of training.
  bool is_idle() const { return paused || bootstrapping; }
  std::optional<std::size_t> index_of(const MemberId& member) const;
  ShareList shares_of(std::size_t index, std::uint64_t round) const;
  ShareList even_shares(std::size_t index) const;
  // Tells whether a voter is new in that round. If so, the votes carry a hash of all weights and
  // not only of a sample.
  bool needs_full_hash(std::uint64_t round) const;
};

// How a view follows from the one before. Its size does not depend on the voters that stay.
struct ViewUpdate {
  View view;  // It has only the voters that are admitted.
  // If that round is under way, each voter keeps its shares of it. Otherwise all are dealt anew.
  std::optional<std::uint64_t> open_round;
};

View apply(const View& previous, const ViewUpdate& update);

// What the view store holds.
struct ViewRecord {
  std::uint64_t term = 0;  // It rises with each new lighthouse.
  View view;
};

}  // namespace roost::quorum
