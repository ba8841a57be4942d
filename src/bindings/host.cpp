#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/support.hpp"
#include "host/local_agent.hpp"
#include "host/spawn/liveness_locks.hpp"
#include "host/spawn/process.hpp"
#include "host/spawn/template.hpp"
#include "net/codec.hpp"

namespace roost::bindings {

// Python never frees an agent or a runtime. Daemon threads use them until the process ends, and a
// forked child, which has none of their threads, must not run their destructors.
void bind_host(nb::module_& module) {
  module.def("has_robust_futexes", &host::LivenessLocks::work);

  nb::class_<host::LocalAgent>(module, "LocalAgent")
      .def_prop_ro("pid", &host::LocalAgent::pid)
      .def(
          "wait",
          [](const host::LocalAgent& self, double seconds) {
            return self.wait(to_duration(seconds));
          },
          ReleaseGil())
      .def_prop_ro("address", &host::LocalAgent::address)
      .def("give_notice", &host::LocalAgent::give_notice)
      .def("stop", &host::LocalAgent::stop, ReleaseGil());

  nb::class_<host::Worker>(module, "Worker")
      .def(
          "__init__",
          [](host::Worker* self, std::string listen, const nb::bytes& program, std::string versions,
             double grace, std::optional<double> once) {
            const auto in_ms = [](double seconds) {
              return static_cast<std::uint64_t>(to_duration(seconds) /
                                                std::chrono::milliseconds(1));
            };
            new (self)
                host::Worker{std::move(listen), std::string(chars_of(program)), std::move(versions),
                             in_ms(grace), once ? std::optional(in_ms(*once)) : std::nullopt};
          },
          nb::arg("listen"), nb::arg("program"), nb::arg("versions"), nb::arg("grace"),
          nb::arg("once").none());
  module.def(
      "start_agent",
      [](const actor::TemplateSpec& spec, const net::Token& token,
         std::optional<host::Worker> worker) {
        const WithoutGil released;
        return new host::LocalAgent(spec, token, std::move(worker));
      },
      nb::rv_policy::reference, nb::arg("spec"), nb::arg("token"), nb::arg("worker").none());

  module.def(
      "start_controller",
      [](host::LocalAgent& agent) { return new actor::Runtime(agent.controller_setup()); },
      nb::rv_policy::reference);

  module.def(
      "serve_as_template",
      []() -> std::optional<actor::Runtime*> {
        auto setup =
            host::serve_as_template({PyOS_BeforeFork, PyOS_AfterFork_Parent, PyOS_AfterFork_Child});
        if (!setup) return std::nullopt;
        return new actor::Runtime(std::move(*setup));
      },
      nb::rv_policy::reference);

  // Makes an exit with status 0 fail. Python's own exit handlers can neither see nor change the
  // status.
  module.def("fail_at_exit", [] {
    ::on_exit(
        [](int status, void*) {
          std::fflush(nullptr);
          if (status == 0) ::_exit(1);
        },
        nullptr);
  });
  module.attr("VERSION") = ROOST_VERSION;
  module.attr("PROTOCOL") = net::protocol_version;
  module.def("interfaces", &net::interfaces);
  module.def("check_address", &net::check_address);
  module.def("bind_to_cpus", &host::bind_to_cpus);
  module.def("bind_to_memory", &host::bind_to_memory);
}

}  // namespace roost::bindings
