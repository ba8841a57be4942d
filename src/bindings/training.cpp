#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/tensors.hpp"
#include "bindings/vectors.hpp"
#include "replica/participant.hpp"

namespace roost::bindings {
namespace {

using replica::Participant;
using replica::RankGroup;
namespace action = replica::action;
namespace task = quorum::task;

nb::bytes bytes_to_python(const Bytes& bytes) { return to_python(bytes.chars()); }

void bind_actions(nb::module_& module) {
  nb::class_<action::Idle>(module, "Idle");                  // NOLINT(bugprone-unused-raii)
  nb::class_<action::SendSnapshot>(module, "SendSnapshot");  // NOLINT(bugprone-unused-raii)
  nb::class_<task::HashWeights>(module, "HashWeights");      // NOLINT(bugprone-unused-raii)
  nb::class_<action::Reduce>(module, "Reduce");              // NOLINT(bugprone-unused-raii)
  nb::class_<task::Bootstrap>(module, "Bootstrap").def_ro("lost", &task::Bootstrap::lost);
  nb::class_<task::Proceed>(module, "Proceed").def_ro("replaying", &task::Proceed::replaying);
  nb::class_<task::Leave>(module, "Leave").def_ro("last", &task::Leave::last);
  nb::class_<task::Compute>(module, "Compute")
      .def_ro("share", &task::Compute::share)
      .def_ro("is_last", &task::Compute::is_last)
      .def_prop_ro("plan", [](const task::Compute& self) {
        return convert_each(self.plan,
                            [](auto range) { return std::pair(range.begin, range.end); });
      });
  nb::class_<action::Restore>(module, "Restore")
      .def_ro("donors", &action::Restore::donors)
      .def_prop_ro("head", [](const action::Restore& self) { return bytes_to_python(self.head); })
      .def_prop_ro("parts",
                   [](const action::Restore& self) { return convert_each(self.parts, lend); });
  nb::class_<replica::Addend>(module, "Addend")
      .def_prop_ro("vector", [](const replica::Addend& self) { return lend(self.vector); })
      .def_ro("adds", &replica::Addend::adds)
      .def_ro("is_lent", &replica::Addend::is_lent);
  nb::class_<action::Commit>(module, "Commit")
      .def_ro("kind", &action::Commit::kind)
      .def_prop_ro("replicas",
                   [](const action::Commit& self) {
                     return convert_each(self.ballots, &replica::Ballot::replica);
                   })
      .def_prop_ro("notes",
                   [](const action::Commit& self) {
                     return convert_each(self.ballots,
                                         [](const auto& each) { return to_python(each.note); });
                   })
      .def_ro("is_first_voter", &action::Commit::is_first_voter)
      .def_prop_ro("sum", [](const action::Commit& self) { return lend(self.sum); });
  nb::class_<quorum::Dismissal>(module, "Dismissal")
      .def_ro("reason", &quorum::Dismissal::reason)
      .def_ro("detail", &quorum::Dismissal::detail);
}

void bind_settings(nb::module_& module) {
  nb::class_<RankGroup>(module, "RankGroup")
      .def(nb::new_([](std::uint32_t rank, std::uint32_t size, const net::Address& address,
                       const net::Token& token) {
        return std::make_shared<RankGroup>(rank, size, address, token);
      }))
      .def_prop_ro("address", &RankGroup::address);
  nb::class_<quorum::JobConfig>(module, "JobConfig")
      .def(
          "__init__",
          [](quorum::JobConfig* self, std::uint32_t shares, bool elastic, bool replays,
             bool striped, const SettingPairs& settings) {
            new (self)
                quorum::JobConfig{shares, elastic, replays, striped, settings_from(settings)};
          },
          nb::arg("shares"), nb::arg("elastic"), nb::arg("replays"), nb::arg("striped"),
          nb::arg("settings"));
  nb::class_<collective::SumPath>(module, "SumPath")
      .def_ro("why_staged", &collective::SumPath::why_staged)
      .def_ro("nccl_bytes", &collective::SumPath::nccl_bytes);
  nb::class_<quorum::Voter>(module, "Voter")
      .def_prop_ro("replica", [](const quorum::Voter& self) { return self.member.replica; })
      .def_ro("name", &quorum::Voter::name)
      .def_ro("joined", &quorum::Voter::joined);
}

void construct_participant(Participant* self, std::shared_ptr<RankGroup> group,
                           const net::Token& token, const net::Address& lighthouse,
                           const nb::bytes& lighthouse_file, const net::Address& listen,
                           bool shares_memory, std::uint32_t replica, std::uint64_t incarnation,
                           const std::string& name, const quorum::JobConfig& config,
                           std::uint64_t progress, std::size_t floats, std::optional<int> gpu,
                           double timeout, double link_timeout, int hang_signal) {
  const replica::ParticipantSettings settings{{replica, incarnation},
                                              lighthouse,
                                              std::string(chars_of(lighthouse_file)),
                                              listen,
                                              shares_memory,
                                              name,
                                              config,
                                              progress,
                                              floats,
                                              gpu,
                                              collective::NcclSettings::from_environment(),
                                              to_duration(timeout),
                                              to_duration(link_timeout),
                                              hang_signal};
  const WithoutGil released;
  new (self) Participant(std::move(group), settings, token);
}

void bind_participant(nb::module_& module) {
  nb::class_<Participant>(module, "Participant")
      .def("__init__", &construct_participant, nb::arg("group"), nb::arg("token"),
           nb::arg("lighthouse"), nb::arg("lighthouse_file"), nb::arg("listen"),
           nb::arg("shares_memory"), nb::arg("replica"), nb::arg("incarnation"), nb::arg("name"),
           nb::arg("config"), nb::arg("progress"), nb::arg("floats"), nb::arg("gpu").none(),
           nb::arg("timeout"), nb::arg("link_timeout"), nb::arg("hang_signal"))
      .def("enter", &Participant::enter)
      .def(
          "begin",
          [](Participant& self, std::uint64_t kind, std::size_t floats, std::size_t doubles,
             bool dealt, bool quantized, bool idle, device::StreamId stream, bool in_lockstep) {
            self.begin({kind, floats, doubles, dealt, quantized, idle, stream, in_lockstep});
          },
          nb::arg("kind"), nb::arg("floats"), nb::arg("doubles"), nb::arg("dealt"),
          nb::arg("quantized"), nb::arg("idle"), nb::arg("stream"), nb::arg("in_lockstep"))
      .def(
          "next_action",
          [](Participant& self, double seconds) { return self.next_action(to_duration(seconds)); },
          ReleaseGil())
      .def("bootstrapped", &Participant::bootstrapped, ReleaseGil())
      .def("restored", &Participant::restored, ReleaseGil())
      .def(
          "send_snapshot",
          [](Participant& self, const nb::bytes& head, const std::vector<ByteArray>& parts) {
            const Bytes copy = Bytes::copy_of(chars_of(head));
            const WithoutGil released;
            self.send_snapshot(copy, convert_each(parts, view_of));
          },
          nb::sig("def send_snapshot(self, head: bytes, parts: collections.abc.Sequence[object], "
                  "/) -> None"))
      .def("wait_for_snapshot", &Participant::wait_for_snapshot, ReleaseGil())
      .def("expect_snapshots_of", &Participant::expect_snapshots_of)
      .def("weights_hashed", &Participant::weights_hashed)
      .def("warmed", &Participant::warmed, ReleaseGil())
      .def("suspend_deadline", &Participant::suspend_deadline)
      .def("open_addend", &Participant::open_addend, nb::arg("can_lend"), ReleaseGil())
      .def("lend", [](Participant& self, const Numbers& offsets, const Numbers& addresses,
                      const Numbers& sizes) { self.lend(pieces_at(offsets, addresses, sizes)); })
      .def(
          "keep_alive", [](Participant&, nb::handle) {}, nb::keep_alive<1, 2>())
      .def("filled", &Participant::filled, nb::arg("floats"), nb::arg("writer"), ReleaseGil())
      .def("computed", &Participant::computed, nb::arg("took_work"), nb::arg("stream"),
           ReleaseGil())
      .def("reduce",
           [](Participant& self, std::uint64_t digest, const nb::bytes& note) {
             const std::string_view chars = chars_of(note);
             const WithoutGil released;
             self.reduce(digest, std::string(chars));
           })
      .def("overlap",
           [](Participant& self, std::uint64_t digest, const nb::bytes& note) {
             const std::string_view chars = chars_of(note);
             const WithoutGil released;
             self.overlap(digest, std::string(chars));
           })
      .def("voters",
           [](Participant& self) {
             const auto view = self.view();
             return view ? std::pair(view->epoch, view->voters)
                         : std::pair(std::uint64_t{0}, std::vector<quorum::Voter>());
           })
      .def_prop_ro("voter_count",
                   [](Participant& self) {
                     const auto view = self.view();
                     return view ? view->voters.size() : 0;
                   })
      .def_prop_ro("epoch",
                   [](Participant& self) {
                     const auto view = self.view();
                     return view ? view->epoch : 0;
                   })
      .def_prop_ro("is_paused",
                   [](Participant& self) {
                     const auto view = self.view();
                     return view && view->paused;
                   })
      .def_prop_ro("round", &Participant::round)
      .def_prop_ro("sum_path", &Participant::sum_path)
      .def("allocate",
           [](Participant& self, std::size_t size) { return lend(self.allocate(size)); })
      .def(
          "all_reduce",
          [](Participant& self, std::uint64_t epoch, const ByteArray& vector, bool quantized,
             device::StreamId stream) {
            const WithoutGil released;
            self.all_reduce(epoch, view_of(vector), stream, quantized, std::nullopt);
          },
          nb::sig("def all_reduce(self, epoch: int, vector: object, quantized: bool, stream: int, "
                  "/) -> None"))
      .def("all_gather",
           [](Participant& self, std::uint64_t epoch, const nb::bytes& note) {
             const std::string copy(chars_of(note));
             std::vector<Bytes> notes;
             {
               const WithoutGil released;
               notes = self.all_reduce(epoch, {}, 0, false, copy);
             }
             return convert_each(notes, bytes_to_python);
           })
      .def("all_gather_ranks",
           [](Participant& self, const nb::bytes& message) {
             std::vector<std::string> messages{std::string(chars_of(message))};
             {
               const WithoutGil released;
               messages = self.all_gather_ranks(std::move(messages.front()));
             }
             return convert_each(messages, to_python);
           })
      .def("ask_to_leave", &Participant::ask_to_leave)
      .def(
          "leave",
          [](Participant& self, bool finished, double seconds) {
            self.leave(finished, to_duration(seconds));
          },
          ReleaseGil());
}

}  // namespace

void bind_training(nb::module_& module) {
  bind_actions(module);
  bind_settings(module);
  bind_participant(module);
}

}  // namespace roost::bindings
