#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "program.hpp"
#include "quorum/member.hpp"
#include "seeds.hpp"

namespace roost::sim {

// Stands for a trainer's state.
struct Model {
  // They differ after any two different updates, even those that would give the same bits in
  // training, so a split history cannot hide.
  std::uint64_t weights = 0;
  std::uint64_t flipped = 0;  // The bits of the weights that are wrong.
  std::uint64_t line = 0;     // The line of the program that it has reached.
};

// What a voter brings to an all-reduce.
struct Part {
  quorum::MemberId member;
  Model model;
  std::vector<std::uint32_t> shares;
  std::uint64_t digest = 0;
};

// Sees all that happens, and throws a Violation when a promise is broken.
class Referee {
 public:
  explicit Referee(const Program& program) : program_(program) {}

  // Returns the attempt's parts so far.
  const std::vector<Part>& on_part(const quorum::Attempt& attempt, Part part);
  void on_stored(const quorum::View& view);
  // Call this for each state that a member is told of, whether or not it lives to apply it.
  void on_commit_id(const quorum::CommitId& state);
  // Call this whenever a member's state has changed.
  void check_weights(const quorum::CommitId& state, std::uint64_t weights);

  const std::vector<Part>& parts_of(const quorum::Attempt& attempt) const {
    return parts_.at(attempt);
  }
  // Returns the newest state of the history that was bootstrapped last.
  quorum::CommitId newest() const { return tips_.empty() ? quorum::CommitId{} : tips_.back(); }

 private:
  void check_commit(const quorum::Attempt& attempt);
  void check_shares(const quorum::Attempt& attempt) const;
  void check_verdict(const quorum::View& before, const quorum::View& view) const;

  const Program& program_;
  std::map<std::uint64_t, quorum::View> views_;  // By epoch.
  std::map<quorum::Attempt, std::vector<Part>> parts_;
  std::vector<quorum::CommitId> tips_;  // One for each bootstrap.
  std::set<std::uint64_t> histories_;
  std::map<std::uint64_t, std::uint64_t> weights_;  // By a commit id's history.
  std::set<quorum::MemberId> veterans_;             // Those whose vote has been in a commit.
};

}  // namespace roost::sim
