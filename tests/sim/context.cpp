#include "context.hpp"

#include <iostream>

namespace roost::sim {

Context::Context(std::uint64_t seed, bool trace, Coverage& coverage)
    : dice(seed),
      replicas(1 + dice.below(6)),
      program(dice, replicas + dice.below(6)),
      settings{.min_replicas = dice.percent(70) ? 1 : 1 + dice.below(replicas),
               .start_replicas = replicas,
               .start_timeout = 1s,
               .silence_timeout = 500ms,
               .hang_timeout = 1500ms,
               .holder_timeout = 40s,
               .stall_timeout = 40s},
      trace_(trace),
      coverage_(coverage) {}

void Context::note(std::string_view what, const std::string& detail) {
  auto entry = coverage_.find(what);
  if (entry == coverage_.end()) entry = coverage_.emplace(what, 0).first;
  ++entry->second;
  if (!trace_) return;
  std::cout << text("{:9.4f}  {} {}\n", in_seconds(scheduler.now() - Time{}), what, detail);
}

void Context::note(std::string_view what, const MemberNode& node) {
  note(what, trace_ ? text("(replica {}, round {}, line {})", node.member_id.replica,
                           node.commit_id.round, node.model.line)
                    : "");
}

}  // namespace roost::sim
