#include <nanobind/stl/optional.h>

#include "actor/runtime.hpp"
#include "base/random.hpp"
#include "bindings/support.hpp"
#include "host/local_agent.hpp"
#include "host/template.hpp"

namespace roost::bindings {

// Python never frees an agent or a runtime. Daemon threads use them until the process ends, and a
// forked child, which has none of their threads, must not run their destructors.
void bind_host(nb::module_& module) {
  nb::class_<host::LocalAgent>(module, "LocalAgent")
      .def_prop_ro("pid", &host::LocalAgent::pid)
      .def("stop", &host::LocalAgent::stop, ReleaseGil());

  module.def(
      "start_agent",
      [](const actor::Recipe& recipe, const net::Token& token) {
        return new host::LocalAgent(recipe, token);
      },
      nb::rv_policy::reference, ReleaseGil());

  module.def(
      "start_controller",
      [](const host::LocalAgent& agent, const net::Token& token) {
        return new actor::Runtime(token, {{random_id(), 0}, agent.address()}, {});
      },
      nb::rv_policy::reference);

  module.def(
      "serve_as_template",
      []() -> std::optional<actor::Runtime*> {
        const auto launch =
            host::serve_as_template({PyOS_BeforeFork, PyOS_AfterFork_Parent, PyOS_AfterFork_Child});
        if (!launch) return std::nullopt;
        return new actor::Runtime(launch->token, launch->proc, host::end_orphaned_proc);
      },
      nb::rv_policy::reference);
}

}  // namespace roost::bindings
