#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/support.hpp"
#include "quorum/lighthouse_server.hpp"
#include "replica/participant.hpp"

namespace roost::bindings {
namespace {

using quorum::LighthouseServer;
using quorum::Reason;
using replica::Participant;
namespace turn = replica::turn;

// Tensors cross by DLPack, so nothing here depends on torch's version.
using ByteArray = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

nb::object lend(const Bytes& bytes) {
  auto* held = new Bytes(bytes);
  const nb::capsule owner(held,
                          [](void* pointer) noexcept { delete static_cast<Bytes*>(pointer); });
  return nb::cast(
      nb::ndarray<nb::array_api, std::uint8_t, nb::ndim<1>>(held->data(), {held->size()}, owner));
}

Bytes borrow(const ByteArray& array) {
  return {std::make_shared<ByteArray>(array),
          {reinterpret_cast<std::byte*>(array.data()), array.size()}};
}

void bind_lighthouse(nb::module_& module) {
  module.attr("MAX_SHARES") = quorum::max_shares;
  nb::enum_<Reason>(module, "Reason")
      .value("DIED", Reason::died)
      .value("LEFT", Reason::left)
      .value("DISCONNECTED", Reason::disconnected)
      .value("SILENT", Reason::silent)
      .value("HUNG", Reason::hung)
      .value("CUT_OFF", Reason::cut_off)
      .value("EVICTED", Reason::evicted)
      .value("MISMATCH", Reason::mismatch)
      .value("NO_LIGHTHOUSE", Reason::no_lighthouse)
      .value("STATE_LOST", Reason::state_lost)
      .value("TOO_FEW_REPLICAS", Reason::too_few_replicas)
      .value("JOB_OVER", Reason::job_over);
  module.def("describe", &quorum::describe);

  nb::class_<quorum::Removal>(module, "Removal")
      .def_prop_ro("replica", [](const quorum::Removal& self) { return self.member.replica; })
      .def_prop_ro("incarnation",
                   [](const quorum::Removal& self) { return self.member.incarnation; })
      .def_ro("reason", &quorum::Removal::reason)
      .def_ro("detail", &quorum::Removal::detail);

  nb::class_<LighthouseServer>(module, "Lighthouse")
      .def(
          "__init__",
          [](LighthouseServer* self, const nb::bytes& view_store, const net::Token& token,
             std::uint32_t replicas, std::uint32_t min_replicas, double silence_timeout,
             double hang_timeout) {
            new (self) LighthouseServer({.min_replicas = min_replicas,
                                         .start_replicas = replicas,
                                         .silence_timeout = to_duration(silence_timeout),
                                         .hang_timeout = to_duration(hang_timeout)},
                                        quorum::ViewStore(chars_of(view_store)), token);
          },
          nb::arg("view_store"), nb::arg("token"), nb::arg("replicas"), nb::arg("min_replicas"),
          nb::arg("silence_timeout"), nb::arg("hang_timeout"))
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

void bind_turns(nb::module_& module) {
  nb::class_<turn::Idle>(module, "Idle");    // NOLINT(bugprone-unused-raii)
  nb::class_<turn::Offer>(module, "Offer");  // NOLINT(bugprone-unused-raii)
  nb::class_<turn::Begin>(module, "Begin").def_ro("step", &turn::Begin::step);
  nb::class_<turn::Compute>(module, "Compute").def_ro("share", &turn::Compute::share);
  nb::class_<turn::Restore>(module, "Restore")
      .def_ro("step", &turn::Restore::step)
      .def_ro("donor", &turn::Restore::donor)
      .def_prop_ro("parts",
                   [](const turn::Restore& self) { return convert_each(self.parts, lend); });
  nb::class_<turn::Commit>(module, "Commit")
      .def_ro("step", &turn::Commit::step)
      .def_ro("replicas", &turn::Commit::replicas)
      .def_ro("leader", &turn::Commit::leader)
      .def_prop_ro("notes",
                   [](const turn::Commit& self) { return convert_each(self.notes, to_python); });
  nb::class_<quorum::Dismissal>(module, "Dismissal")
      .def_ro("reason", &quorum::Dismissal::reason)
      .def_ro("detail", &quorum::Dismissal::detail);
}

void bind_participant(nb::module_& module) {
  using Pair = std::pair<std::string, std::string>;
  nb::class_<Participant>(module, "Participant")
      .def(
          "__init__",
          [](Participant* self, const nb::bytes& view_store, const net::Token& token,
             std::uint32_t replica, std::uint64_t incarnation, std::uint32_t shares,
             std::size_t floats, const std::vector<Pair>& settings) {
            const auto to_setting = [](const Pair& pair) {
              return quorum::Setting{pair.first, pair.second};
            };
            new (self) Participant({.id = {replica, incarnation},
                                    .view_store = std::string(chars_of(view_store)),
                                    .shares = shares,
                                    .floats = floats,
                                    .settings = convert_each(settings, to_setting)},
                                   token);
          },
          nb::arg("view_store"), nb::arg("token"), nb::arg("replica"), nb::arg("incarnation"),
          nb::arg("shares"), nb::arg("floats"), nb::arg("settings"))
      .def(
          "next_turn",
          [](Participant& self, double seconds) { return self.next_turn(to_duration(seconds)); },
          ReleaseGil())
      .def("restored", &Participant::restored)
      .def(
          "offer",
          [](Participant& self, const std::vector<ByteArray>& parts) {
            self.offer(convert_each(parts, borrow));
          },
          nb::sig("def offer(self, parts: collections.abc.Sequence[object], /) -> None"))
      .def("share_vector", [](Participant& self) { return lend(self.share_vector()); })
      .def("computed",
           [](Participant& self, std::uint32_t share, const nb::bytes& note) {
             std::string copy(chars_of(note));
             const WithoutGil released;
             self.computed(share, std::move(copy));
           })
      .def("result", [](const Participant& self) { return lend(self.result()); })
      .def(
          "leave", [](Participant& self, double seconds) { self.leave(to_duration(seconds)); },
          ReleaseGil());
}

}  // namespace

void bind_training(nb::module_& module) {
  bind_lighthouse(module);
  bind_turns(module);
  bind_participant(module);
}

}  // namespace roost::bindings
