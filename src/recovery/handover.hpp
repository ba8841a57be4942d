#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "recovery/types.hpp"

namespace roost::recovery {

// Keeps replicas that leave alive until their state is safe: a checkpoint has it, or others train
// on. The leader writes a checkpoint as it leaves. If none comes of that, another is told to.
class Handover {
 public:
  struct LetGo {
    ReplicaId replica = 0;
    bool must_write = false;
  };

  void on_committed(ReplicaId replica, std::uint64_t step) { training_[replica] = step; }
  void on_checkpoint(std::uint64_t step) { saved_ = std::max(saved_, step); }
  void on_resumed(std::uint64_t step) { saved_ = step; }
  // It has left the lighthouse's view, and still has the state of that step.
  void on_leaving(ReplicaId replica, std::uint64_t step, bool writes);
  // Its trainer has failed or ended.
  void on_gone(ReplicaId replica);

  std::vector<LetGo> decide(const std::function<bool(ReplicaId)>& is_about_to_leave, Time now);

  // Whether another replica may yet write a checkpoint as it leaves.
  bool has_other_than(ReplicaId replica) const;

 private:
  struct Waiter {
    std::uint64_t step = 0;
    std::optional<Time> since;  // Set by the first decide().
  };

  std::map<ReplicaId, std::uint64_t> training_;  // The last step of each.
  std::map<ReplicaId, Waiter> waiting_;
  std::set<ReplicaId> writers_;
  std::uint64_t saved_ = 0;
};

}  // namespace roost::recovery
