#pragma once

#include <cstdint>

#include "base/hash.hpp"

namespace roost::quorum {

// Identifies a state of training by the commits that led to it, as a git commit id does. Two
// members with the same id have applied the same updates.
//
// A *round* is what one commit decides: a step, a DiLoCo sync, or the result of a function that one
// replica ran for all.
struct CommitId {
  std::uint64_t round = 0;
  std::uint64_t history = 0;  // A hash of the epochs in which all rounds so far were attempted.

  // Returns the first state of a history that is bootstrapped in `epoch`.
  static CommitId genesis(std::uint64_t epoch) { return {0, hash_of({epoch})}; }
  // Returns the state after the next round, as that was attempted in `epoch`.
  CommitId next(std::uint64_t epoch) const { return {round + 1, hash_of({history, round, epoch})}; }
  bool operator==(const CommitId&) const = default;
};

}  // namespace roost::quorum
