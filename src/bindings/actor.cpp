#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "actor/output_reader.hpp"
#include "bindings/bodies.hpp"

namespace roost::bindings {
namespace {

using actor::ActorId;
using actor::CallPtr;
using actor::Delivery;
using actor::Destination;
using actor::Ending;
using actor::Outcome;
using actor::OutputReader;
using actor::Runtime;

void bind_traffic(nb::class_<Runtime>& runtime) {
  runtime
      .def(
          "wait",
          [](Runtime& self, Doorbell& doorbell, double seconds, int also) {
            self.wait(doorbell, to_duration(seconds), also);
          },
          ReleaseGil())
      // These two are the short way through a wait. They give up at the first thing out of the way.
      .def("wait_for_call",
           [](Runtime& self, actor::Call& call, Doorbell& doorbell, double seconds) {
             if (call.done()) return;
             const WithoutGil released;
             call.subscribe(doorbell.shared_from_this());
             if (!call.done()) self.wait(doorbell, to_duration(seconds));
           })
      .def("wait_for_letter",
           [](Runtime& self, ActorId actor, Doorbell& doorbell) {
             if (auto letter = self.take_letter(actor)) return letter;
             const WithoutGil released;
             if (!self.has_alert(actor)) self.wait(doorbell, std::chrono::hours(24));
             return self.take_letter(actor);
           })
      .def("add_waiters_elsewhere", &Runtime::add_waiters_elsewhere)
      .def("subscribe", &Runtime::subscribe)
      .def("note_wait", [](Runtime& self, ActorId actor, const Addressed& on,
                           std::uint64_t call) { self.note_wait(actor, on.to, call); })
      .def(
          "flush", [](Runtime& self, double seconds) { self.flush(to_duration(seconds)); },
          ReleaseGil())
      .def("has_credit",
           [](Runtime& self, const Addressed& to, const std::shared_ptr<Doorbell>& doorbell) {
             return self.has_credit(to.to, doorbell);
           })
      // Without credit these two send nothing, and give None or False.
      .def("try_call",
           [](Runtime& self, const Addressed& to, nb::handle body,
              actor::Gather gather) -> std::optional<CallPtr> {
             if (!self.has_credit(to.to, nullptr)) return std::nullopt;
             return self.call(to.to, to.letter, body_from(self, body), gather);
           })
      .def("try_cast",
           [](Runtime& self, const Addressed& to, nb::handle body, ActorId sender) {
             if (!self.has_credit(to.to, nullptr)) return false;
             actor::Letter letter = to.letter;
             letter.sender = sender;
             self.cast(to.to, std::move(letter), body_from(self, body));
             return true;
           })
      .def("open_port", &Runtime::open_port)
      .def("close_port", &Runtime::close_port)
      .def("take", &Runtime::take)
      .def("reply_to",
           [](Runtime& self, const Delivery& letter, nb::handle body) {
             self.reply(letter.from, Outcome::returned, body_from(self, body));
           })
      .def("reply", [](Runtime& self, const actor::ReplyAddress& to, Outcome outcome,
                       nb::handle body) { self.reply(to, outcome, body_from(self, body)); })
      .def("lend", &Runtime::lend)
      .def("take_over", [](Runtime& self, actor::ReplyAddress& address, const Destination& lender,
                           ActorId actor) {
        self.take_over(address, lender.procs.at(lender.ranks.at(0)), actor);
      });
}

void bind_lives(nb::class_<Runtime>& runtime) {
  runtime.def("take_letter", &Runtime::take_letter)
      .def("take_alert", &Runtime::take_alert)
      .def("request_end", &Runtime::request_end)
      .def("stop_owned",
           [](Runtime& self, ActorId actor, const Ending& ending, double grace) {
             return self.stop_owned(actor, ending, to_duration(grace));
           })
      .def("begin_cleanup",
           [](Runtime& self, ActorId actor, const Ending& ending, double limit) {
             self.begin_cleanup(actor, ending, to_duration(limit));
           })
      .def("end_actor", &Runtime::end_actor)
      .def("lives", &Runtime::lives)
      .def(
          "spawn",
          [](Runtime& self, ActorId owner, const Addressed& members, nb::handle body,
             std::optional<RestartPolicy> restart, std::vector<actor::Recipe> recipes,
             const std::optional<Destination>& output, bool detached, bool despite_notice) {
            actor::Blueprint mesh{owner,
                                  members.letter.name,
                                  members.to,
                                  members.letter.extent,
                                  body_from(self, body),
                                  restart,
                                  std::move(recipes)};
            if (output) mesh.output = output->procs.at(output->ranks.at(0));
            mesh.detached = detached;
            mesh.despite_notice = despite_notice;
            return self.spawn(std::move(mesh));
          },
          nb::arg("owner"), nb::arg("members"), nb::arg("body"), nb::arg("restart").none(),
          nb::arg("recipes"), nb::arg("output").none(), nb::arg("detached"),
          nb::arg("despite_notice") = false)
      .def("stop_procs",
           [](Runtime& self, const Destination& procs, const std::string& reason, double grace) {
             return self.stop_procs(procs, reason, to_duration(grace));
           })
      .def("replace_boot", [](Runtime& self, std::uint64_t mesh,
                              nb::handle body) { self.replace_boot(mesh, body_from(self, body)); })
      .def("stop_actors", &Runtime::stop_actors)
      .def("attach",
           [](Runtime& self, const std::vector<std::string>& hosts, const net::Token& token,
              double patience, double silence, const std::vector<std::string>& tunnels) {
             return self.attach(hosts, token, to_duration(patience), to_duration(silence), tunnels);
           })
      .def("shut_down", &Runtime::shut_down);
}

}  // namespace

void bind_actor(nb::module_& module) {
  nb::class_<Runtime> runtime(module, "Runtime");
  runtime.def_prop_ro("token", &Runtime::token)
      .def_prop_ro("orphaned", &Runtime::orphaned)
      .def_prop_ro("host", [](const Runtime& self) { return self.self().host; })
      .def_prop_ro("mesh", [](const Runtime& self) { return self.self().id.mesh; })
      .def_prop_ro("rank", [](const Runtime& self) { return self.self().id.rank; });
  bind_traffic(runtime);
  bind_lives(runtime);

  nb::class_<OutputReader>(module, "OutputReader")
      .def(nb::init<Runtime&>())
      .def("wait", &OutputReader::wait, ReleaseGil())
      .def("take",
           [](OutputReader& self, bool all) {
             return convert_each(self.take(all), [](const actor::PrintedLine& line) {
               return std::pair(line.is_error, to_python(line.text));
             });
           })
      .def("set_window", [](OutputReader& self, std::uint64_t mesh, double seconds) {
        self.set_window(mesh, to_duration(seconds));
      });
}

}  // namespace roost::bindings
