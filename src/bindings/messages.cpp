// The values that go into and come out of the runtime.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/bodies.hpp"
#include "net/codec.hpp"
#include "roost/region.hpp"

namespace roost::bindings {
namespace {

using actor::Call;
using actor::Delivery;
using actor::Destination;
using actor::ExitKind;
using actor::Gather;
using actor::MessageKind;
using actor::Outcome;
using actor::Phase;
using actor::ReplyAddress;

std::string string_of(const nb::bytes& bytes) { return std::string(chars_of(bytes)); }

std::chrono::milliseconds in_milliseconds(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(to_duration(seconds));
}

void bind_enums(nb::module_& module) {
  module.attr("PROC_MAILBOX") = actor::proc_mailbox;
  module.attr("ROOT_ACTOR") = actor::root_actor;
  nb::enum_<MessageKind>(module, "MessageKind")
      .value("ENDPOINT", MessageKind::endpoint)
      .value("PORT", MessageKind::port)
      .value("BOOT", MessageKind::boot)
      .value("SPAWN", MessageKind::spawn)
      .value("TASK", MessageKind::task)
      .value("STOP", MessageKind::stop);
  nb::enum_<Outcome>(module, "Outcome")
      .value("RETURNED", Outcome::returned)
      .value("RAISED", Outcome::raised)
      .value("FAILED", Outcome::failed)
      .value("HOST_LOST", Outcome::host_lost)
      .value("UNAUTHORIZED", Outcome::unauthorized);
  nb::enum_<Gather>(module, "Gather")
      .value("MERGED", Gather::merged)
      .value("UNMERGED", Gather::unmerged)
      .value("EACH", Gather::each);
  nb::enum_<ExitKind>(module, "ExitKind")
      .value("STOPPED", ExitKind::stopped)
      .value("FAILED", ExitKind::failed)
      .value("RESTARTING", ExitKind::restarting);
  nb::enum_<Phase>(module, "Phase")
      .value("STARTING", Phase::starting)
      .value("RUNNING", Phase::running)
      .value("STOPPING_CHILDREN", Phase::stopping_children)
      .value("CLEANING_UP", Phase::cleaning_up)
      .value("RELEASING", Phase::releasing)
      .value("ENDED", Phase::ended);
}

void bind_outgoing(nb::module_& module) {
  nb::class_<Destination>(module, "Destination")
      .def("__init__",
           [](Destination* self, std::uint64_t mesh, std::vector<std::string> hosts,
              std::uint32_t per_host, std::vector<std::uint32_t> ranks, actor::MailboxId mailbox) {
             new (self) Destination{{mesh, std::move(hosts), per_host}, std::move(ranks), mailbox};
           });
  nb::class_<Recipient>(module, "Recipient")
      .def("__init__", [](Recipient* self, Destination to, MessageKind kind, std::string name,
                          const mesh::Region& region, std::uint32_t first_index) {
        new (self) Recipient{std::move(to),
                             {.kind = kind,
                              .name = std::move(name),
                              .extent = net::encode(region.extent()),
                              .first_index = first_index}};
      });
  // Bytes, because neither paths nor variables need be text.
  nb::class_<actor::TemplateSpec>(module, "TemplateSpec")
      .def("__init__", [](actor::TemplateSpec* self, const std::vector<nb::bytes>& command,
                          const std::vector<nb::bytes>& environment, const nb::bytes& directory,
                          bool adds_to_host_environment) {
        new (self) actor::TemplateSpec{convert_each(command, string_of),
                                       convert_each(environment, string_of), string_of(directory),
                                       adds_to_host_environment};
      });
  nb::class_<RestartPolicy>(module, "RestartPolicy")
      .def("__init__", [](RestartPolicy* self, bool whole_mesh, std::uint32_t budget, double window,
                          double backoff, double max_backoff) {
        new (self) RestartPolicy{whole_mesh, budget, in_milliseconds(window),
                                 in_milliseconds(backoff), in_milliseconds(max_backoff)};
      });
}

void bind_incoming(nb::module_& module) {
  nb::class_<ReplyAddress>(module, "ReplyAddress")
      .def("__getstate__", [](const ReplyAddress& self) { return to_python(net::encode(self)); })
      .def("__setstate__", [](ReplyAddress& self, const nb::bytes& state) {
        new (&self) ReplyAddress(net::decode<ReplyAddress>(chars_of(state)));
      });
  nb::class_<Delivery>(module, "Delivery")
      .def_prop_ro("kind", [](const Delivery& self) { return self.envelope.kind; })
      .def_prop_ro("name", [](const Delivery& self) { return self.envelope.name; })
      .def_prop_ro("subject", [](const Delivery& self) { return self.envelope.subject; })
      .def_prop_ro("actor", [](const Delivery& self) { return self.from.responder; })
      .def_prop_ro("index", &Delivery::index)
      .def_prop_ro(
          "extent",
          [](const Delivery& self) { return net::decode<mesh::Region>(self.envelope.extent); })
      .def_prop_ro("wants_reply", [](const Delivery& self) { return self.from.call != 0; })
      .def_prop_ro("reply_address", [](const Delivery& self) { return ReplyAddress(self.from); })
      // Once, so that a context that outlives the message does not hold on to its body.
      .def(
          "take_body", [](Delivery& self) { return body_to_python(std::exchange(self.body, {})); },
          nb::sig("def take_body(self) -> bytes | memoryview"));
  nb::class_<actor::Exit>(module, "Exit")
      .def(nb::init<ExitKind, std::string>())
      .def_ro("kind", &actor::Exit::kind)
      .def_ro("cause", &actor::Exit::cause);
  nb::class_<actor::Undeliverable>(module, "Undeliverable")
      .def_ro("name", &actor::Undeliverable::name)
      .def_ro("cause", &actor::Undeliverable::cause);
  nb::class_<actor::NextPhase>(module, "NextPhase")
      .def_ro("phase", &actor::NextPhase::phase)
      .def_ro("exit", &actor::NextPhase::exit)
      .def_ro("children", &actor::NextPhase::children)
      .def_prop_ro("timeout", [](const actor::NextPhase& self) {
        return std::chrono::duration<double>(self.timeout).count();
      });
  nb::class_<actor::Failure>(module, "Failure")
      .def_ro("mesh", &actor::Failure::mesh)
      .def_ro("mesh_name", &actor::Failure::mesh_name)
      .def_ro("index", &actor::Failure::index)
      .def_ro("cause", &actor::Failure::cause)
      .def_ro("proc_died", &actor::Failure::proc_died);
}

nb::tuple answer_to_python(std::size_t index, const actor::Answer& answer) {
  return nb::make_tuple(index, answer.outcome, body_to_python(answer.body));
}

// The bodies if every rank returned, and otherwise the answer of the lowest that did not.
nb::object results_of(const Call& call) {
  if (!call.done()) return nb::none();
  const auto& answers = call.answers();
  for (std::size_t index = 0; index < answers.size(); ++index) {
    const auto& answer = answers[index];
    if (answer && answer->outcome != Outcome::returned) return answer_to_python(index, *answer);
  }
  nb::list bodies;
  for (const auto& answer : answers) bodies.append(body_to_python(answer.value().body));
  return bodies;
}

}  // namespace

void bind_messages(nb::module_& module) {
  bind_enums(module);
  bind_outgoing(module);
  bind_incoming(module);
  nb::class_<Call>(module, "Call")
      .def("subscribe", &Call::subscribe)
      .def("done", &Call::done)
      .def_prop_ro("id", &Call::id)
      .def("results", &results_of,
           nb::sig("def results(self) -> list[bytes | memoryview] | "
                   "tuple[int, Outcome, bytes | memoryview] | None"))
      .def(
          "arrival",
          [](const Call& self, std::size_t earlier) -> nb::object {
            const auto arrival = self.arrival(earlier);
            if (!arrival) return nb::none();
            return answer_to_python(arrival->first, arrival->second);
          },
          nb::sig("def arrival(self, earlier: int, /) -> "
                  "tuple[int, Outcome, bytes | memoryview] | None"));
}

}  // namespace roost::bindings
