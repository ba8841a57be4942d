#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "links.hpp"

namespace roost::sim {

// Stands in for the trainers. They do what a Participant and its Python code do, with symbols in
// place of tensors.
class Trainers {
 public:
  // `wake` lets a member go on once its trainer has done something. `crash` ends its process.
  Trainers(Context& sim, const MemberCallback& wake, MemberCallback crash)
      : sim_(sim), wake_(wake), crash_(std::move(crash)), links_(sim, wake) {}

  // Runs the trainer's program and tasks until it has to wait.
  void work(MemberNode& node);

  // A trainer was told to bootstrap from a checkpoint, and there is none.
  bool lacks_checkpoint() const { return lacks_checkpoint_; }
  // The newest state in which a trainer reached the end of the program.
  const std::optional<quorum::CommitId>& finished_at() const { return finished_at_; }

 private:
  void run_line(MemberNode& node);
  bool take_task(MemberNode& node);
  void occupy(MemberNode& node, Duration duration, Scheduler::Action then);
  void bootstrap(MemberNode& node, bool lost);
  void restore(MemberNode& node);
  void send_snapshot(MemberNode& node, const std::vector<quorum::StateTransfer>& transfers);
  void proceed(MemberNode& node, bool replaying);
  void compute(MemberNode& node, std::uint32_t share);
  void apply(MemberNode& node, const quorum::task::Apply& task);
  void replay(MemberNode& node);
  void update(MemberNode& node, const quorum::CommitId& state, const quorum::Attempt& attempt);
  void leave(MemberNode& node, quorum::Leaving how);
  void dismiss(MemberNode& node, quorum::Reason reason);

  Context& sim_;
  MemberCallback wake_;
  MemberCallback crash_;
  Links links_;
  std::optional<Model> checkpoint_;
  bool lacks_checkpoint_ = false;
  std::optional<quorum::CommitId> finished_at_;
};

}  // namespace roost::sim
