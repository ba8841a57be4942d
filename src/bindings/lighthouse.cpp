#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/support.hpp"
#include "quorum/lighthouse_server.hpp"

namespace roost::bindings {

void bind_lighthouse(nb::module_& module) {
  using quorum::LighthouseServer;
  using quorum::Reason;
  module.attr("MAX_SHARES") = quorum::max_shares;
  nb::enum_<Reason>(module, "Reason")
      .value("DIED", Reason::died)
      .value("LEFT", Reason::left)
      .value("DISCONNECTED", Reason::disconnected)
      .value("SILENT", Reason::silent)
      .value("HUNG", Reason::hung)
      .value("CUT_OFF", Reason::cut_off)
      .value("DIVERGED", Reason::diverged)
      .value("EVICTED", Reason::evicted)
      .value("MISMATCH", Reason::mismatch)
      .value("LOST_TRACK", Reason::lost_track)
      .value("NO_LIGHTHOUSE", Reason::no_lighthouse)
      .value("NO_MAJORITY", Reason::no_majority)
      .value("STATE_LOST", Reason::state_lost)
      .value("TOO_FEW_REPLICAS", Reason::too_few_replicas)
      .value("JOB_OVER", Reason::job_over);
  module.def("describe", &quorum::describe);
  module.def("first_difference", [](const SettingPairs& newcomer, const SettingPairs& job) {
    return quorum::first_difference(settings_from(newcomer), settings_from(job));
  });

  nb::class_<quorum::Removal>(module, "Removal")
      .def_prop_ro("replica", [](const quorum::Removal& self) { return self.member.replica; })
      .def_prop_ro("incarnation",
                   [](const quorum::Removal& self) { return self.member.incarnation; })
      .def_ro("reason", &quorum::Removal::reason)
      .def_ro("detail", &quorum::Removal::detail);
  nb::class_<quorum::Pause>(module, "Pause")
      .def_prop_ro("replica", [](const quorum::Pause& self) { return self.learner.replica; })
      .def_prop_ro("seconds", [](const quorum::Pause& self) { return in_seconds(self.duration); });

  nb::class_<LighthouseServer>(module, "Lighthouse")
      .def(
          "__init__",
          [](LighthouseServer* self, const nb::bytes& view_store, const net::Address& address,
             const net::Token& token, std::uint32_t replicas, std::uint32_t min_replicas,
             double start_timeout, double silence_timeout, double hang_timeout) {
            new (self)
                LighthouseServer({.min_replicas = min_replicas,
                                  .start_replicas = replicas,
                                  .start_timeout = to_duration(start_timeout),
                                  .silence_timeout = to_duration(silence_timeout),
                                  .hang_timeout = to_duration(hang_timeout),
                                  .holder_timeout = to_duration(hang_timeout)},
                                 quorum::ViewStore(chars_of(view_store)),
                                 address.empty() ? net::fresh_unix_address() : address, token);
          },
          nb::arg("view_store"), nb::arg("address"), nb::arg("token"), nb::arg("replicas"),
          nb::arg("min_replicas"), nb::arg("start_timeout"), nb::arg("silence_timeout"),
          nb::arg("hang_timeout"))
      .def_prop_ro("address", &LighthouseServer::address)
      .def("report_death",
           [](LighthouseServer& self, std::uint32_t replica, std::uint64_t incarnation) {
             self.report_death({replica, incarnation});
           })
      .def(
          "next_event",
          [](LighthouseServer& self, double seconds) {
            return self.next_event(to_duration(seconds));
          },
          ReleaseGil());
}

std::vector<quorum::Setting> settings_from(const SettingPairs& pairs) {
  return convert_each(pairs,
                      [](const auto& pair) { return quorum::Setting{pair.first, pair.second}; });
}

}  // namespace roost::bindings
