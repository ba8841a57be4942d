#pragma once

#include <functional>
#include <optional>

#include "actor/runtime.hpp"

namespace roost::host {

// What an interpreter has to do around a fork.
struct ForkHooks {
  std::function<void()> before = [] {};
  std::function<void()> in_parent = [] {};
  std::function<void()> in_child = [] {};
};

// The main function of a warm template, for its main thread. A template is a fork server: it has
// done its imports, and forks a proc at each order of the agent that started it. A template with
// threads is not safe to fork, so its procs run its command afresh.
//
// It returns in each proc, which then holds its liveness lock. In the template itself it returns
// null, once the agent is done with it.
std::optional<actor::Runtime::Setup> serve_as_template(const ForkHooks& hooks);

}  // namespace roost::host
