#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>

#include "base/text.hpp"
#include "nodes.hpp"
#include "seeds.hpp"

namespace roost::sim {

using MemberCallback = std::function<void(MemberNode&)>;

// What all parts of one simulated job share. The seed decides the job's shape.
class Context {
 public:
  Context(std::uint64_t seed, bool trace, Coverage& coverage);

  // Counts an occurrence for the coverage, and prints it if the run is traced.
  void note(std::string_view what, const std::string& detail = {});
  void note(std::string_view what, const MemberNode& node);

  MemberNode& find(const quorum::MemberId& id) { return members.at(id.incarnation - 1); }
  bool is_current(const MemberNode& node) const {
    return node.alive && current.at(node.member_id.replica) == &node;
  }

  Dice dice;
  Scheduler scheduler{dice};
  std::uint32_t replicas;
  Program program;
  quorum::LighthouseSettings settings;
  Referee referee{program};

  bool chaos = true;     // Faults are being injected.
  bool restarts = true;  // The supervisor restarts members that end.
  bool calm = false;     // No live member may be lost.

  std::deque<MemberNode> members;                // Every incarnation so far.
  std::map<std::uint32_t, MemberNode*> current;  // Each replica's newest incarnation.

 private:
  bool trace_;
  Coverage& coverage_;
};

}  // namespace roost::sim
