#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "actor/output/output_reader.hpp"
#include "bindings/bodies.hpp"

namespace roost::bindings {
namespace {

using actor::ActorId;
using actor::CallPtr;
using actor::Delivery;
using actor::Destination;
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
      // These two are the fast paths of waiting. They return at the first wake-up of any kind.
      .def("wait_for_call",
           [](Runtime& self, actor::Call& call, Doorbell& doorbell, double seconds) {
             if (call.done()) return;
             const WithoutGil released;
             call.subscribe(doorbell.shared_from_this());
             if (!call.done()) self.wait(doorbell, to_duration(seconds));
           })
      .def("wait_for_message",
           [](Runtime& self, ActorId actor, Doorbell& doorbell) {
             if (auto message = self.take_message(actor)) return message;
             const WithoutGil released;
             if (!self.has_alert(actor)) self.wait(doorbell, std::chrono::hours(24));
             return self.take_message(actor);
           })
      .def("spin_for_call",
           [](Runtime& self, actor::Call& call, Doorbell& doorbell) {
             if (call.done()) return;
             const WithoutGil released;
             doorbell.take_ring();
             call.subscribe(doorbell.shared_from_this());
             if (!call.done()) self.spin(doorbell);
           })
      .def("add_waiters_elsewhere", &Runtime::add_waiters_elsewhere)
      .def("subscribe", &Runtime::subscribe)
      .def("note_wait", [](Runtime& self, ActorId actor, const Recipient& on,
                           std::uint64_t call) { self.note_wait(actor, on.to, call); })
      .def(
          "flush", [](Runtime& self, double seconds) { self.flush(to_duration(seconds)); },
          ReleaseGil())
      .def("has_credit",
           [](Runtime& self, const Recipient& to, const std::shared_ptr<Doorbell>& doorbell) {
             return self.has_credit(to.to, doorbell);
           })
      // Without credit these two send nothing, and give None or False.
      .def("try_call",
           [](Runtime& self, const Recipient& to, nb::handle body,
              actor::Gather gather) -> std::optional<CallPtr> {
             if (!self.has_credit(to.to, nullptr)) return std::nullopt;
             return self.call(to.to, to.envelope, body_from(self, body), gather);
           })
      .def("try_cast",
           [](Runtime& self, const Recipient& to, nb::handle body, ActorId sender) {
             if (!self.has_credit(to.to, nullptr)) return false;
             actor::Envelope envelope = to.envelope;
             envelope.sender = sender;
             self.cast(to.to, std::move(envelope), body_from(self, body));
             return true;
           })
      .def("open_port", &Runtime::open_port)
      .def("close_port", &Runtime::close_port)
      .def("take", &Runtime::take)
      .def("reply_to",
           [](Runtime& self, const Delivery& message, nb::handle body) {
             self.reply(message.from, Outcome::returned, body_from(self, body));
           })
      .def("reply", [](Runtime& self, const actor::ReplyAddress& to, Outcome outcome,
                       nb::handle body) { self.reply(to, outcome, body_from(self, body)); })
      .def("lend", &Runtime::lend)
      .def("take_over", [](Runtime& self, actor::ReplyAddress& address, const Destination& lender,
                           ActorId actor) {
        self.take_over(address, lender.procs.at(lender.ranks.at(0)), actor);
      });
}

void bind_lifecycle(nb::class_<Runtime>& runtime) {
  runtime.def("take_message", &Runtime::take_message)
      .def("take_alert", &Runtime::take_alert)
      .def("has_alert", &Runtime::has_alert)
      .def("finish_alert", &Runtime::finish_alert)
      .def("must_exit", &Runtime::must_exit)
      .def("abort", &Runtime::abort)
      .def(
          "advance",
          [](Runtime& self, ActorId actor, const std::optional<std::string>& error, double children,
             double cleanup) {
            return self.advance(actor, error, {to_duration(children), to_duration(cleanup)});
          },
          nb::arg("actor"), nb::arg("error").none(), nb::arg("children_timeout"),
          nb::arg("cleanup_timeout"))
      .def("fail_actor", &Runtime::fail_actor)
      .def("fail_boot", &Runtime::fail_boot)
      .def("begin_shutdown", &Runtime::begin_shutdown)
      .def_prop_ro("is_shutting_down", &Runtime::is_shutting_down)
      .def("stop_local_actors", &Runtime::stop_local_actors)
      .def("stop_root_children", [](Runtime& self, actor::ExitKind kind, double grace) {
        return self.stop_root_children(kind, to_duration(grace));
      });
}

void bind_meshes(nb::class_<Runtime>& runtime) {
  runtime
      .def(
          "spawn",
          [](Runtime& self, ActorId owner, const Recipient& members, nb::handle body,
             std::optional<RestartPolicy> restart, std::vector<actor::TemplateSpec> templates,
             const std::optional<Destination>& output, bool detached, bool despite_notice) {
            actor::MeshSpec mesh{owner,
                                 members.envelope.name,
                                 members.to,
                                 members.envelope.extent,
                                 body_from(self, body),
                                 restart,
                                 std::move(templates)};
            if (output) mesh.output = output->procs.at(output->ranks.at(0));
            mesh.detached = detached;
            mesh.despite_notice = despite_notice;
            return self.spawn(std::move(mesh));
          },
          nb::arg("owner"), nb::arg("members"), nb::arg("body"), nb::arg("restart").none(),
          nb::arg("templates"), nb::arg("output").none(), nb::arg("detached"),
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
              double timeout, double silence, const std::vector<std::string>& tunnels) {
             return self.attach(hosts, token, to_duration(timeout), to_duration(silence), tunnels);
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
  bind_lifecycle(runtime);
  bind_meshes(runtime);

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
