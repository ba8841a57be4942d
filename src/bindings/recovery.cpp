#include "bindings/recovery.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/support.hpp"
#include "recovery/bug_detector.hpp"
#include "recovery/job_policy.hpp"
#include "recovery/lighthouse_policy.hpp"
#include "recovery/replica_policy.hpp"

namespace roost::bindings {
namespace {

using recovery::JobPolicy;

// Binds a plain struct, given all its fields in order. Python can make one and read it, and
// `field_names()` lets it record one.
template <typename T, typename... Types>
void bind_struct(nb::handle scope, const char* name, std::pair<const char*, Types T::*>... fields) {
  nb::class_<T> type(scope, name);
  type.def(nb::init<Types...>(), nb::arg(fields.first)...);
  (type.def_ro(fields.first, fields.second), ...);
  type.def_static("field_names", [=] { return std::vector<std::string>{fields.first...}; });
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FIELD(name) \
  std::pair<const char*, decltype(&T::name)> { #name, &T::name }
#define BIND_STRUCT(scope, from, name, ...)                  \
  {                                                          \
    using T = from::name;                                    \
    bind_struct<T>(scope, #name __VA_OPT__(, ) __VA_ARGS__); \
  }
// NOLINTEND(bugprone-macro-parentheses)

void bind_recovery_enums(nb::module_& module) {
  using recovery::Cause, recovery::Drain, recovery::Order, recovery::Outcome, recovery::Role;
  nb::enum_<Role>(module, "SupervisorRole")
      .value("HOST", Role::host)
      .value("LIGHTHOUSE", Role::lighthouse)
      .value("REPLICA", Role::replica);
  nb::enum_<Cause>(module, "Cause")
      .value("CRASH", Cause::crash)
      .value("EXCEPTION", Cause::exception)
      .value("GPU", Cause::gpu)
      .value("COLLECTIVE", Cause::collective)
      .value("LOST", Cause::lost)
      .value("UNFIT", Cause::unfit)
      .value("DIED", Cause::died)
      .value("LEFT", Cause::left)
      .value("DISCONNECTED", Cause::disconnected)
      .value("SILENT", Cause::silent)
      .value("HUNG", Cause::hung)
      .value("CUT_OFF", Cause::cut_off)
      .value("DIVERGED", Cause::diverged)
      .value("EVICTED", Cause::evicted)
      .value("LOST_TRACK", Cause::lost_track)
      .value("NO_LIGHTHOUSE", Cause::no_lighthouse)
      .value("NO_MAJORITY", Cause::no_majority)
      .value("STATE_LOST", Cause::state_lost)
      .value("TOO_FEW_REPLICAS", Cause::too_few_replicas)
      .value("JOB_OVER", Cause::job_over);
  nb::enum_<Outcome>(module, "ReplicaOutcome")
      .value("FINISHED", Outcome::finished)
      .value("LATE", Outcome::late)
      .value("LEFT", Outcome::left)
      .value("ABANDONED", Outcome::abandoned)
      .value("DISPLACED", Outcome::displaced)
      .value("FAILING", Outcome::failing);
  nb::enum_<Drain>(module, "Drain")
      .value("NOTICE", Drain::notice)
      .value("SET_ASIDE", Drain::set_aside);
  nb::enum_<Order>(module, "ReplicaOrder")
      .value("LEAVE", Order::leave)
      .value("LEAVE_HOST", Order::leave_host)
      .value("LEAVE_GPUS", Order::leave_gpus)
      .value("HALT", Order::halt)
      .value("JOB_FINISHED", Order::job_finished)
      .value("GO_WITHOUT_CHECKPOINT", Order::go_without_checkpoint)
      .value("WRITE_CHECKPOINT_AND_GO", Order::write_checkpoint_and_go);
}

void bind_recovery_settings(nb::module_& module) {
  using recovery::Settings;
  nb::class_<Settings> type(module, "RecoverySettings");
  type.def(nb::init<>())
      .def_rw("replicas", &Settings::replicas)
      .def_rw("working_hosts", &Settings::working_hosts)
      .def_rw("replicas_per_host", &Settings::replicas_per_host)
      .def_rw("hosts_per_replica", &Settings::hosts_per_replica)
      .def_rw("ranks_per_host", &Settings::ranks_per_host)
      .def_rw("is_local", &Settings::is_local)
      .def_rw("is_detached", &Settings::is_detached)
      .def_rw("max_restarts", &Settings::max_restarts, nb::arg().none());
  for (const auto& [name, member] :
       {std::pair("tick", &Settings::tick), std::pair("hang_timeout", &Settings::hang_timeout),
        std::pair("silence_timeout", &Settings::silence_timeout),
        std::pair("host_timeout", &Settings::host_timeout),
        std::pair("write_timeout", &Settings::write_timeout)}) {
    type.def_prop_rw(
        name, [field = member](const Settings& self) { return in_seconds(self.*field); },
        [field = member](Settings& self, double seconds) { self.*field = to_duration(seconds); });
  }
}

void bind_job_changes(nb::handle job) {
  namespace change = recovery::change;
  BIND_STRUCT(job, change, AddHost, FIELD(host), FIELD(name), FIELD(supervisor))
  BIND_STRUCT(job, change, HostReady, FIELD(host), FIELD(name), FIELD(ip), FIELD(is_on_loopback),
              FIELD(sees_run_folder), FIELD(gpus))
  BIND_STRUCT(job, change, DrainHost, FIELD(host), FIELD(why))
  BIND_STRUCT(job, change, RemoveHost, FIELD(host))
  BIND_STRUCT(job, change, SetSlotAside, FIELD(host), FIELD(slot))
  BIND_STRUCT(job, change, Begin)
  BIND_STRUCT(job, change, QueueReplica, FIELD(replica))
  BIND_STRUCT(job, change, StartReplica, FIELD(supervisor), FIELD(replica), FIELD(hosts),
              FIELD(slot), FIELD(restarts))
  BIND_STRUCT(job, change, VacateReplica, FIELD(replica), FIELD(outcome))
  BIND_STRUCT(job, change, CountFault, FIELD(replica), FIELD(at), FIELD(host), FIELD(suspects_gpu))
  BIND_STRUCT(job, change, StartLighthouse, FIELD(supervisor), FIELD(host))
  BIND_STRUCT(job, change, ClaimViews)
  BIND_STRUCT(job, change, StopSupervisor, FIELD(supervisor), FIELD(trainer_is_dead),
              FIELD(has_cleanup))
  BIND_STRUCT(job, change, WindDown)
}

void bind_job_actions(nb::handle job) {
  namespace action = recovery::action;
  BIND_STRUCT(job, action, OrderReplica, FIELD(supervisor), FIELD(order))
  BIND_STRUCT(job, action, ReportDeath, FIELD(lighthouse), FIELD(replica), FIELD(incarnation))
  BIND_STRUCT(job, action, ReportProgress, FIELD(lighthouse))
  BIND_STRUCT(job, action, WarmUp, FIELD(supervisor))
  BIND_STRUCT(job, action, StopAgain, FIELD(supervisor))
  BIND_STRUCT(job, action, PingHosts)
  BIND_STRUCT(job, action, ReplaceHost, FIELD(host), FIELD(avoid))
  BIND_STRUCT(job, action, RenewHosts, FIELD(hosts))
  BIND_STRUCT(job, action, LogFault, FIELD(role), FIELD(replica), FIELD(cause), FIELD(detail),
              FIELD(host_name))
  BIND_STRUCT(job, action, LogPlacement, FIELD(replica), FIELD(host_names))
  BIND_STRUCT(job, action, LogRetirement, FIELD(replica), FIELD(outcome))
  BIND_STRUCT(job, action, LogBadGpu, FIELD(replica), FIELD(host_name), FIELD(gpu))
  BIND_STRUCT(job, action, GiveUp, FIELD(reason), FIELD(can_checkpoint))
  BIND_STRUCT(job, action, LoseTouch)
  BIND_STRUCT(job, action, Halted)
}

void bind_deployment(nb::class_<JobPolicy>& job) {
  BIND_STRUCT(job, recovery, Supervisor, FIELD(role), FIELD(host), FIELD(replica))
  job.def("supervisors", [](const JobPolicy& self) { return self.deployment().supervisors; })
      .def("is_current",
           [](const JobPolicy& self, recovery::SupervisorId id) {
             return self.deployment().supervisors.contains(id);
           })
      .def("host_of",
           [](const JobPolicy& self, recovery::SupervisorId id) {
             return self.deployment().supervisors.at(id).host;
           })
      .def("host_supervisor_of",
           [](const JobPolicy& self, recovery::SupervisorId id) {
             const recovery::Deployment& all = self.deployment();
             return all.supervisors.contains(id)
                        ? all.hosts.at(all.supervisors.at(id).host).supervisor
                        : 0;
           })
      .def("ready_hosts",
           [](const JobPolicy& self) {
             std::map<recovery::SupervisorId, recovery::HostId> ready;
             for (const auto& [id, host] : self.deployment().hosts) {
               if (host.ready) ready[host.supervisor] = id;
             }
             return ready;
           })
      .def("lighthouse", [](const JobPolicy& self) { return self.deployment().lighthouse; })
      .def("supervisor_of",
           [](const JobPolicy& self, recovery::ReplicaId id) {
             const auto& replicas = self.deployment().replicas;
             return replicas.contains(id) ? replicas.at(id).supervisor : std::nullopt;
           })
      .def("queued_replicas",
           [](const JobPolicy& self) {
             const auto& queue = self.deployment().queue;
             return std::vector(queue.begin(), queue.end());
           })
      .def("dead_incarnations", [](const JobPolicy& self) {
        std::map<recovery::ReplicaId, std::uint64_t> dead;
        for (const auto& [id, replica] : self.deployment().replicas) {
          if (replica.dead_incarnation != 0) dead[id] = replica.dead_incarnation;
        }
        return dead;
      });
}

void bind_job_policy(nb::module_& module) {
  nb::class_<JobPolicy> job(module, "JobPolicy");
  bind_job_changes(job);
  bind_job_actions(job);
  bind_deployment(job);
  BIND_STRUCT(job, recovery, Loss, FIELD(supervisor), FIELD(cause), FIELD(detail))
  BIND_STRUCT(job, JobPolicy, TrainerFault, FIELD(cause), FIELD(rank), FIELD(gpu), FIELD(at))
  job.def(nb::init<const recovery::Settings&, recovery::SupervisorId>())
      .def("restore", &JobPolicy::restore)
      .def("on_attached", &JobPolicy::on_attached)
      .def("add_host", &JobPolicy::add_host)
      .def("add_own_machine", &JobPolicy::add_own_machine)
      .def("on_host_gone", &JobPolicy::on_host_gone)
      .def("add_replica", &JobPolicy::add_replica)
      .def("wind_down", &JobPolicy::wind_down)
      .def("halt", &JobPolicy::halt)
      .def("finish", &JobPolicy::finish)
      .def("expect_fault", &JobPolicy::expect_fault)
      .def("on_answer", &JobPolicy::on_answer)
      .def("on_failure", &JobPolicy::on_failure)
      .def("tick", &JobPolicy::tick)
      .def("on_host_ready", &JobPolicy::on_host_ready)
      .def("on_notice", &JobPolicy::on_notice)
      .def("on_unfit", &JobPolicy::on_unfit)
      .def("on_listening", &JobPolicy::on_listening)
      .def("on_isolated", &JobPolicy::on_isolated)
      .def("on_trainer_started", &JobPolicy::on_trainer_started)
      .def("on_trainer_fault", &JobPolicy::on_trainer_fault)
      .def("on_leaving", &JobPolicy::on_leaving)
      .def("on_writing", &JobPolicy::on_writing)
      .def("on_retired", &JobPolicy::on_retired)
      .def("on_committed", &JobPolicy::on_committed)
      .def("on_checkpoint", &JobPolicy::on_checkpoint)
      .def("on_resumed", &JobPolicy::on_resumed)
      .def("is_another_leaving", &JobPolicy::is_another_leaving)
      .def_prop_ro("is_over", &JobPolicy::is_over)
      .def("take_effects", [](JobPolicy& self) {
        recovery::Effects effects = self.take_effects(Clock::now());
        return std::pair(std::move(effects.changes), std::move(effects.actions));
      });
}

void bind_replica_policy(nb::module_& module) {
  using recovery::ReplicaPolicy;
  nb::class_<ReplicaPolicy> replica(module, "ReplicaPolicy");
  BIND_STRUCT(replica, ReplicaPolicy, StartTrainer, FIELD(incarnation), FIELD(restarts))
  BIND_STRUCT(replica, ReplicaPolicy, StopTrainer, FIELD(gracefully))
  BIND_STRUCT(replica, ReplicaPolicy, ReportDeath, FIELD(incarnation))
  BIND_STRUCT(replica, ReplicaPolicy, AskToLeave)
  BIND_STRUCT(replica, ReplicaPolicy, WatchWriters)
  BIND_STRUCT(replica, ReplicaPolicy, ReportWriting, FIELD(is_news))
  BIND_STRUCT(replica, ReplicaPolicy, Retire, FIELD(outcome))
  replica.def(nb::init<const recovery::Settings&, recovery::SupervisorId, std::uint32_t, bool>())
      .def("on_rank_started", &ReplicaPolicy::on_rank_started)
      .def("on_warming_up", &ReplicaPolicy::on_warming_up)
      .def("on_joining", &ReplicaPolicy::on_joining)
      .def("on_joined", &ReplicaPolicy::on_joined)
      .def("on_committed", &ReplicaPolicy::on_committed)
      .def("on_leaving", &ReplicaPolicy::on_leaving)
      .def("on_rank_ended", &ReplicaPolicy::on_rank_ended)
      .def("on_fault", &ReplicaPolicy::on_fault)
      .def("on_writer", &ReplicaPolicy::on_writer)
      .def("on_writer_died", &ReplicaPolicy::on_writer_died)
      .def("wind_down", &ReplicaPolicy::wind_down)
      .def("leave_gpus", &ReplicaPolicy::leave_gpus)
      .def("halt", &ReplicaPolicy::halt)
      .def("on_notice", &ReplicaPolicy::on_notice)
      .def("on_job_finished", &ReplicaPolicy::on_job_finished)
      .def("stay_down",
           [](ReplicaPolicy& self, double seconds) { self.stay_down(to_duration(seconds)); })
      .def("tick", &ReplicaPolicy::tick, nb::arg("frozen").none())
      .def("take_actions", [](ReplicaPolicy& self) { return self.take_actions(Clock::now()); })
      .def_prop_ro("incarnation", &ReplicaPolicy::incarnation)
      .def_prop_ro("is_running", &ReplicaPolicy::is_running)
      .def_prop_ro("has_joined", &ReplicaPolicy::has_joined)
      .def_prop_ro("watches_for_freezes", &ReplicaPolicy::watches_for_freezes);
}

void bind_lighthouse_policy(nb::module_& module) {
  using recovery::LighthousePolicy;
  nb::class_<LighthousePolicy> lighthouse(module, "LighthousePolicy");
  BIND_STRUCT(lighthouse, LighthousePolicy, Start)
  BIND_STRUCT(lighthouse, LighthousePolicy, Stop)
  BIND_STRUCT(lighthouse, LighthousePolicy, GiveUp)
  lighthouse.def(nb::init<const recovery::Settings&>())
      .def("on_answer", &LighthousePolicy::on_answer)
      .def("on_fault", &LighthousePolicy::on_fault)
      .def("on_progress", &LighthousePolicy::on_progress)
      .def("tick", &LighthousePolicy::tick)
      .def("take_actions", [](LighthousePolicy& self) { return self.take_actions(Clock::now()); })
      .def_prop_ro("is_running", &LighthousePolicy::is_running);
}

void bind_bug_detector(nb::module_& module) {
  using recovery::BugDetector;
  nb::class_<BugDetector> detector(module, "BugDetector");
  BIND_STRUCT(detector, BugDetector, Position, FIELD(step), FIELD(share), FIELD(committed),
              FIELD(in_once))
  BIND_STRUCT(detector, BugDetector, Occurrence, FIELD(origin), FIELD(position), FIELD(replica),
              FIELD(host), FIELD(gpu), FIELD(at))
  detector.attr("REMEMBERED") = BugDetector::remembered;
  detector.def(nb::init<>()).def("add", &BugDetector::add);
}

}  // namespace

void bind_recovery(nb::module_& module) {
  bind_recovery_enums(module);
  bind_recovery_settings(module);
  BIND_STRUCT(module, recovery, Timeout, FIELD(cause), FIELD(detail), FIELD(rank),
              FIELD(suspects_gpu))
  nb::class_<recovery::Wake>(module, "Wake").def_prop_ro("seconds", [](const recovery::Wake& self) {
    return in_seconds(self.delay);
  });
  bind_job_policy(module);
  bind_replica_policy(module);
  bind_lighthouse_policy(module);
  bind_bug_detector(module);
}

#undef BIND_STRUCT
#undef FIELD

}  // namespace roost::bindings
