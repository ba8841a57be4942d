#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/support.hpp"
#include "quorum/driver/lighthouse_server.hpp"

namespace roost::bindings {
namespace {

// Calls a Python object that has the two methods of a VersionedFolder, from any thread.
class PythonStore : public quorum::VersionedStore {
 public:
  explicit PythonStore(nb::object object) : object_(std::move(object)) {}

  Value load() const override {
    const nb::gil_scoped_acquire gil;
    const auto [version, bytes] = nb::cast<std::pair<std::uint64_t, nb::bytes>>(call("load"));
    return {version, std::string(chars_of(bytes))};
  }

  bool compare_and_swap(std::uint64_t expected, const std::string& bytes) const override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<bool>(call("compare_and_swap", expected, to_python(bytes)));
  }

  std::string name() const override { return "the run folder"; }

 private:
  nb::object call(const char* method, const auto&... arguments) const {
    try {
      return object_.attr(method)(arguments...);
    } catch (const nb::python_error& error) {
      throw Error(Fault::system,
                  std::string("cannot use the view store: ") + nb::str(error.value()).c_str());
    }
  }

  nb::object object_;
};

quorum::ViewStore store_from(nb::object store) {
  if (nb::isinstance<nb::bytes>(store))
    return quorum::ViewStore(chars_of(nb::cast<nb::bytes>(store)));
  return quorum::ViewStore(std::make_shared<PythonStore>(std::move(store)));
}

void bind_folder_store(nb::module_& module) {
  using quorum::VersionedFolder;
  nb::class_<VersionedFolder>(module, "VersionedFolder")
      .def("__init__",
           [](VersionedFolder* self, const nb::bytes& folder) {
             new (self) VersionedFolder(chars_of(folder));
           })
      .def("load",
           [](const VersionedFolder& self) {
             const auto [version, bytes] = self.load();
             return std::pair(version, to_python(bytes));
           })
      .def("compare_and_swap",
           [](const VersionedFolder& self, std::uint64_t expected, const nb::bytes& bytes) {
             const std::string copy(chars_of(bytes));
             const WithoutGil released;
             return self.compare_and_swap(expected, copy);
           });
}

}  // namespace

void bind_lighthouse(nb::module_& module) {
  using quorum::LighthouseServer;
  using quorum::Reason;
  bind_folder_store(module);
  const nb::exception<quorum::StoreUnwritable> refusal(module, "StoreUnwritable",
                                                       module.attr("RoostError"));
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
          [](LighthouseServer* self, nb::object view_store, const net::Address& address,
             const net::Token& token, std::uint32_t replicas, std::uint32_t min_replicas,
             double start_timeout, double silence_timeout, double hang_timeout,
             double isolation_timeout) {
            new (self)
                LighthouseServer({.min_replicas = min_replicas,
                                  .start_replicas = replicas,
                                  .start_timeout = to_duration(start_timeout),
                                  .silence_timeout = to_duration(silence_timeout),
                                  .hang_timeout = to_duration(hang_timeout),
                                  .holder_timeout = to_duration(hang_timeout),
                                  .isolation_timeout = to_duration(isolation_timeout)},
                                 store_from(std::move(view_store)),
                                 address.empty() ? net::fresh_unix_address() : address, token);
          },
          nb::arg("view_store"), nb::arg("address"), nb::arg("token"), nb::arg("replicas"),
          nb::arg("min_replicas"), nb::arg("start_timeout"), nb::arg("silence_timeout"),
          nb::arg("hang_timeout"), nb::arg("isolation_timeout"))
      .def_prop_ro("address", &LighthouseServer::address)
      .def_prop_ro("term", &LighthouseServer::term)
      .def_prop_ro("is_deposed", &LighthouseServer::is_deposed)
      .def_prop_ro("may_be_isolated", &LighthouseServer::may_be_isolated)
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
