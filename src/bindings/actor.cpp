#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "actor/runtime.hpp"
#include "bindings/support.hpp"

namespace roost::bindings {
namespace {

using actor::Answer;
using actor::Call;
using actor::Delivery;
using actor::Destination;
using actor::Failure;
using actor::LetterKind;
using actor::MailboxId;
using actor::Outcome;
using actor::Recipe;
using actor::Runtime;

std::string string_of(const nb::bytes& bytes) { return std::string(chars_of(bytes)); }

void bind_values(nb::module_& module) {
  module.attr("PROC_MAILBOX") = actor::proc_mailbox;
  nb::enum_<LetterKind>(module, "LetterKind")
      .value("MESSAGE", LetterKind::message)
      .value("POST", LetterKind::post)
      .value("BOOT", LetterKind::boot)
      .value("SPAWN", LetterKind::spawn)
      .value("STOP", LetterKind::stop);
  nb::enum_<Outcome>(module, "Outcome")
      .value("RETURNED", Outcome::returned)
      .value("RAISED", Outcome::raised)
      .value("FAILED", Outcome::failed);

  nb::class_<Destination>(module, "Destination")
      .def("__init__",
           [](Destination* self, std::uint64_t mesh, std::vector<std::string> hosts,
              std::uint32_t per_host, std::vector<std::uint32_t> ranks, MailboxId mailbox) {
             new (self) Destination{{mesh, std::move(hosts), per_host}, std::move(ranks), mailbox};
           });
  // Bytes, because neither paths nor variables need be text.
  nb::class_<Recipe>(module, "Recipe")
      .def("__init__", [](Recipe* self, const std::vector<nb::bytes>& command,
                          const std::vector<nb::bytes>& environment, const nb::bytes& directory) {
        new (self) Recipe{convert_each(command, string_of), convert_each(environment, string_of),
                          string_of(directory)};
      });
  nb::class_<Delivery>(module, "Delivery")
      .def_prop_ro("kind", [](const Delivery& self) { return self.letter.kind; })
      .def_prop_ro("subject", [](const Delivery& self) { return self.letter.subject; })
      .def_prop_ro("index", [](const Delivery& self) { return self.letter.index; })
      .def_prop_ro("wants_reply", [](const Delivery& self) { return self.letter.call != 0; })
      .def_prop_ro("body", [](const Delivery& self) { return to_python(self.body.chars()); });
  nb::class_<Failure>(module, "Failure")
      .def_ro("mesh_name", &Failure::mesh_name)
      .def_ro("index", &Failure::index)
      .def_ro("cause", &Failure::cause)
      .def_ro("proc_died", &Failure::proc_died);
  nb::class_<Answer>(module, "Answer")
      .def_ro("outcome", &Answer::outcome)
      .def_prop_ro("body", [](const Answer& self) { return to_python(self.body.chars()); });
  nb::class_<Call>(module, "Call")
      .def("subscribe", &Call::subscribe)
      .def("done", &Call::done)
      .def("answers", &Call::answers);
}

}  // namespace

void bind_actor(nb::module_& module) {
  bind_values(module);
  nb::class_<Runtime>(module, "Runtime")
      .def_prop_ro("token", &Runtime::token)
      .def_prop_ro("orphaned", &Runtime::orphaned)
      .def_prop_ro("host", [](const Runtime& self) { return self.self().host; })
      .def_prop_ro("mesh", [](const Runtime& self) { return self.self().id.mesh; })
      .def_prop_ro("rank", [](const Runtime& self) { return self.self().id.rank; })
      .def("spawn_procs",
           [](Runtime& self, MailboxId owner, std::string name, const Destination& procs,
              const Recipe& recipe, const nb::bytes& boot) {
             return self.spawn_procs(owner, std::move(name), procs, recipe, from_python(boot));
           })
      .def("spawn_actors",
           [](Runtime& self, MailboxId owner, std::string name, const Destination& actors,
              const nb::bytes& body) {
             return self.spawn_actors(owner, std::move(name), actors, from_python(body));
           })
      .def("stop_procs",
           [](Runtime& self, const Destination& procs, const nb::bytes& reason, double grace) {
             return self.stop_procs(procs, from_python(reason), to_duration(grace));
           })
      .def("stop_actors",
           [](Runtime& self, const Destination& actors, const nb::bytes& reason) {
             return self.stop_actors(actors, from_python(reason));
           })
      .def("wait_for_credit",
           [](Runtime& self, const Destination& to, double seconds) {
             if (self.wait_for_credit(to, {})) return true;
             const WithoutGil released;
             return self.wait_for_credit(to, to_duration(seconds));
           })
      .def("call", [](Runtime& self, const Destination& to,
                      const nb::bytes& body) { return self.call(to, from_python(body)); })
      .def("cast", [](Runtime& self, const Destination& to, LetterKind kind,
                      const nb::bytes& body) { self.cast(to, kind, from_python(body)); })
      .def("open_port", &Runtime::open_port)
      .def("close_port", &Runtime::close_port)
      .def("subscribe", &Runtime::subscribe)
      .def("take", &Runtime::take)
      .def("take_failure", &Runtime::take_failure)
      .def("reply", [](Runtime& self, const Delivery& to, Outcome outcome,
                       const nb::bytes& body) { self.reply(to, outcome, from_python(body)); })
      .def("end_actor", &Runtime::end_actor)
      .def("has_ended", &Runtime::has_ended);
}

}  // namespace roost::bindings
