#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <vector>

#include "quorum/member.hpp"

namespace roost::sim {

// Stands for a model's weights. It differs after any two different updates, even those that would
// give the same bits in training, so a split history cannot hide.
using Weights = std::uint64_t;

struct Gradient {
  std::uint32_t share = 0;
  Weights taken_at = 0;
};

struct Sum {
  quorum::Attempt attempt;
  std::vector<Gradient> gradients;
};

struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Sees all that happens, and throws a Violation when a promise is broken.
class Referee {
 public:
  explicit Referee(std::uint32_t shares) : shares_(shares) {}

  // Returns the weights after the update.
  Weights on_apply(const quorum::task::Apply& commit, Weights before, const Sum& sum) const;
  void on_stored(const quorum::View& view) const;
  // For each member's state, after every event.
  void check_state(const quorum::Mark& state, Weights weights);
  // For a commit that a member has been told of, whether or not it lives to apply it.
  void check_mark(const quorum::Mark& state);

  std::uint64_t newest_step() const { return marks_.empty() ? 0 : marks_.rbegin()->first; }

 private:
  std::uint32_t shares_;
  std::map<std::uint64_t, quorum::Mark> marks_;  // By step, from 1.
  std::map<std::uint64_t, Weights> weights_;     // By a mark's history.
};

}  // namespace roost::sim
