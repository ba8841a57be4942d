#pragma once

#include <functional>
#include <optional>

#include "actor/runtime.hpp"

namespace roost::host {

// What an interpreter needs done around a fork.
struct ForkHooks {
  std::function<void()> before = [] {};
  std::function<void()> in_parent = [] {};
  std::function<void()> in_child = [] {};
};

// The life of a warm template: forks a proc at each order of the agent that started it. Returns in
// each proc, with its liveness lock held; and in the template, with nothing, when the agent is done
// with it. A template that has threads is not safe to fork, so its procs run its command anew. Main
// thread.
std::optional<actor::Runtime::Setup> serve_as_template(const ForkHooks& hooks);

}  // namespace roost::host
