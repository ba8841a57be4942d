#pragma once

#include <deque>

#include "trainer.hpp"

namespace roost::sim {

// The processes of a simulated job, the messages between them, the view store, and a simple
// supervisor that restarts what ends.
class World {
 public:
  explicit World(Context& sim);

  void start_lighthouse();
  void start_member(std::uint32_t replica);
  void crash(LighthouseNode& node);
  void crash(MemberNode& node);

  const quorum::View& view() const { return stored_.view; }
  // Returns the lighthouse that wrote to the store last, or null.
  LighthouseNode* leader() const { return stored_lighthouse_; }
  const std::deque<LighthouseNode>& lighthouses() const { return lighthouses_; }
  // Tells whether the member is a voter that could go on.
  bool is_holder(const MemberNode& node) const;
  bool has_ended() const { return stored_.view.ending || trainers_.lacks_checkpoint(); }

 private:
  void tick(LighthouseNode& node);
  void flush(LighthouseNode& node);
  void on_removal(const LighthouseNode& node, const quorum::Removal& removal);
  void store(LighthouseNode& node, const quorum::ViewRecord& record);
  void check_view(LighthouseNode& node, const quorum::View& view);
  void check_loss(const quorum::View& view) const;
  void check_ending(quorum::Reason reason) const;
  void tick(MemberNode& node);
  void flush(MemberNode& node);

  Context& sim_;
  Trainers trainers_;
  int next_node_ = 0;
  std::deque<LighthouseNode> lighthouses_;

  std::uint64_t store_version_ = 0;
  quorum::ViewRecord stored_;
  LighthouseNode* stored_lighthouse_ = nullptr;
};

}  // namespace roost::sim
