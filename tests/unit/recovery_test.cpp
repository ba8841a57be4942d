// The recovery policies, one decision at a time. tests/sim/recovery/ runs them all together.

#include <boost/test/unit_test.hpp>

#include "recovery/bug_detector.hpp"
#include "recovery/job_policy.hpp"
#include "recovery/lighthouse_policy.hpp"
#include "recovery/replica_policy.hpp"

namespace roost::test::of_recovery {
namespace {

using namespace recovery;
using namespace std::chrono_literals;
using Names = std::vector<std::string>;

template <typename T, typename Actions>
std::vector<T> only(const Actions& actions) {
  std::vector<T> found;
  for (const auto& each : actions) {
    if (const T* wanted = std::get_if<T>(&each)) found.push_back(*wanted);
  }
  return found;
}

// A job whose hosts are all ready, and whose replicas have been placed.
struct Job {
  Job(const Settings& settings, const Names& hosts, std::uint32_t gpus = 0) : policy(settings, 0) {
    for (const std::string& name : hosts) policy.add_host(name, name);
    for (const std::string& name : hosts) make_ready(name, gpus);
    step();
  }

  void make_ready(const std::string& name, std::uint32_t gpus = 0) {
    policy.on_host_ready(host(name), {.host = name, .name = name, .gpus = gpus});
  }

  std::vector<Action> step() {
    Effects effects = policy.take_effects(now += 1s);
    records.insert(records.end(), effects.changes.begin(), effects.changes.end());
    return effects.actions;
  }

  // All supervisors answer, but for those on the silent host.
  std::vector<Action> tick(int count = 1, const std::string& silent = {}) {
    std::vector<Action> all;
    for (; count > 0; --count) {
      for (const auto& [id, each] : policy.deployment().supervisors) {
        if (each.host != silent) policy.on_answer(id);
      }
      policy.tick();
      for (Action& each : step()) all.push_back(std::move(each));
    }
    return all;
  }

  std::vector<Action> fault(ReplicaId id, Cause cause, double at,
                            std::optional<std::string> gpu = {}) {
    policy.on_trainer_fault(replica(id), {cause, 0, std::move(gpu), at});
    return step();
  }

  std::vector<Action> retire(ReplicaId id, Outcome outcome) {
    policy.on_retired(replica(id), outcome);
    return step();
  }

  SupervisorId host(const std::string& name) const {
    return policy.deployment().hosts.at(name).supervisor;
  }
  const Replica& state(ReplicaId id) const { return policy.deployment().replicas.at(id); }
  SupervisorId replica(ReplicaId id) const { return state(id).supervisor.value(); }
  std::string lighthouse_host() const {
    return policy.deployment().supervisors.at(policy.deployment().lighthouse.value()).host;
  }

  JobPolicy policy;
  std::vector<Change> records;
  Time now;
};

Settings one_per_host(std::uint32_t replicas) {
  return {.replicas = replicas, .working_hosts = replicas};
}

BOOST_AUTO_TEST_SUITE(recovery_test)

BOOST_AUTO_TEST_CASE(replicas_go_to_the_emptiest_hosts_and_the_lighthouse_to_a_spare) {
  Job job({.replicas = 4, .working_hosts = 3, .replicas_per_host = 2}, {"a", "b", "c", "spare"});
  for (const auto& [id, host] :
       std::map<ReplicaId, std::string>{{0, "a"}, {1, "b"}, {2, "c"}, {3, "a"}}) {
    BOOST_TEST(job.state(id).hosts == Names{host});
  }
  BOOST_TEST(job.state(3).slot == 1U);
  BOOST_TEST(job.lighthouse_host() == "spare");
}

BOOST_AUTO_TEST_CASE(a_replica_waits_until_there_are_hosts_for_all_of_its_ranks) {
  Job job({.replicas = 1, .working_hosts = 2, .hosts_per_replica = 2}, {"a", "b", "c"});
  job.policy.add_replica(1);
  BOOST_TEST(only<change::StartReplica>(job.step()).empty());
  job.policy.add_host("d", "d");
  job.make_ready("d");
  BOOST_TEST(only<action::LogPlacement>(job.step()).at(0).host_names == (Names{"c", "d"}));
}

BOOST_AUTO_TEST_CASE(the_replica_of_a_lost_host_is_fenced_and_moves_to_a_spare) {
  Job job(one_per_host(2), {"a", "b", "spare"});
  const SupervisorId old = job.replica(1);
  job.policy.on_failure({old, Cause::crash, "its host is gone"});
  job.policy.on_failure({job.host("b"), Cause::crash, "it is gone"});
  const auto actions = job.step();

  const auto faults = only<action::LogFault>(actions);
  BOOST_TEST((faults.size() == 1U && faults[0].cause == Cause::lost && faults[0].replica == 1U));
  const std::uint64_t dead = only<action::ReportDeath>(actions).at(0).incarnation;
  BOOST_TEST((old < dead && dead < job.replica(1)));
  BOOST_TEST(only<action::ReplaceHost>(actions).at(0).host == "b");
  BOOST_TEST(job.state(1).hosts == Names{"spare"});
}

BOOST_AUTO_TEST_CASE(a_host_is_set_aside_at_its_third_crash_within_half_an_hour) {
  Job job(one_per_host(2), {"a", "b", "spare"});
  for (const double at : {1, 2, 2000, 2001}) {
    BOOST_TEST(job.fault(1, Cause::crash, at).empty());
  }
  BOOST_TEST(job.fault(1, Cause::exception, 2002).empty());
  job.policy.expect_fault(1);
  BOOST_TEST(job.fault(1, Cause::crash, 2003).empty());
  BOOST_TEST(job.fault(1, Cause::crash, 2003).empty());  // A journal has it once more.

  BOOST_TEST(only<change::DrainHost>(job.fault(1, Cause::crash, 2004)).at(0).host == "b");
  job.retire(1, Outcome::displaced);
  BOOST_TEST(job.state(1).hosts == Names{"spare"});
  BOOST_TEST(only<action::ReplaceHost>(job.tick(2)).at(0).avoid);
}

BOOST_AUTO_TEST_CASE(a_failing_host_stays_if_no_other_has_room) {
  Job job(one_per_host(2), {"a", "b"});
  for (const double at : {1, 2, 3, 4}) BOOST_TEST(job.fault(1, Cause::crash, at).empty());
}

BOOST_AUTO_TEST_CASE(a_replica_gets_other_gpus_at_their_second_fault) {
  Job job({.replicas = 2, .replicas_per_host = 8, .is_local = true}, {"here"}, /*gpus=*/3);
  job.fault(0, Cause::gpu, 1, "bus");
  const auto actions = job.fault(0, Cause::gpu, 2, "bus");
  BOOST_TEST((only<action::OrderReplica>(actions).at(0).order == Order::leave_gpus));
  job.retire(0, Outcome::displaced);
  BOOST_TEST(job.state(0).slot == 2U);
}

BOOST_AUTO_TEST_CASE(a_replica_that_fails_on_three_hosts_is_given_up) {
  Job job(one_per_host(1), {"a", "b", "c", "d"});
  const auto fail = [&] {
    return only<action::LogRetirement>(job.retire(0, Outcome::failing)).at(0);
  };
  BOOST_TEST((fail().outcome == Outcome::displaced));
  BOOST_TEST((fail().outcome == Outcome::displaced));
  BOOST_TEST((fail().outcome == Outcome::abandoned));
}

BOOST_AUTO_TEST_CASE(hosts_that_all_have_notice_are_renewed_together_once_all_have_left) {
  Job job(one_per_host(2), {"a", "b"});
  job.policy.on_notice(job.host("a"));
  job.policy.on_notice(job.host("b"));
  job.retire(1, Outcome::left);
  BOOST_TEST(only<change::StopSupervisor>(job.tick(5)).empty());
  const auto actions = job.retire(0, Outcome::left);
  BOOST_TEST(only<action::RenewHosts>(actions).at(0).hosts == (Names{"a", "b"}));
  BOOST_TEST(job.policy.deployment().queue.size() == 2U);
}

BOOST_AUTO_TEST_CASE(a_lighthouse_whose_host_is_silent_moves_before_it_evicts_anybody) {
  Job job(one_per_host(2), {"a", "b", "spare"});
  job.tick(2, "spare");
  BOOST_TEST(job.lighthouse_host() == "a");
}

BOOST_AUTO_TEST_CASE(an_isolated_lighthouse_moves_only_once_until_a_step_is_committed) {
  Job job(one_per_host(3), {"a", "b", "c", "spare"});
  const auto isolate = [&] {
    job.policy.on_isolated(job.policy.deployment().lighthouse.value());
    job.step();
    return job.lighthouse_host();
  };
  BOOST_TEST(isolate() == "a");
  BOOST_TEST(isolate() == "a");
  job.policy.on_committed(0, 1, true, true);
  BOOST_TEST(isolate() == "b");
}

BOOST_AUTO_TEST_CASE(a_controller_that_hears_no_host_leaves_a_detached_job_alone) {
  Job job({.replicas = 2, .working_hosts = 2, .is_detached = true}, {"a", "b"});
  job.policy.on_failure({job.host("a"), Cause::crash, "it is gone"});
  BOOST_TEST(only<action::PingHosts>(job.step()).size() == 1U);
  job.policy.on_failure({job.host("b"), Cause::crash, "it is gone"});
  const auto actions = job.step();
  BOOST_TEST(only<action::LoseTouch>(actions).size() == 1U);
  BOOST_TEST(only<change::StopSupervisor>(actions).empty());
}

BOOST_AUTO_TEST_CASE(a_new_controller_goes_on_from_the_records) {
  const Settings settings{.replicas = 2, .working_hosts = 2, .is_detached = true};
  Job job(settings, {"a", "b", "spare"});
  job.fault(0, Cause::crash, 1);
  job.policy.on_notice(job.host("b"));
  job.step();

  JobPolicy successor(settings, 0);
  for (const Change& record : job.records) successor.restore(record);
  BOOST_TEST((successor.deployment() == job.policy.deployment()));
  successor.on_attached({{job.replica(0), Cause::crash, "it has died meanwhile"}});
  const auto actions = successor.take_effects(job.now).actions;
  BOOST_TEST(only<action::OrderReplica>(actions).at(0).supervisor == job.replica(1));
  BOOST_TEST(only<change::StartReplica>(actions).at(0).restarts == 1U);
}

BOOST_AUTO_TEST_CASE(a_replica_is_not_blamed_for_a_host_that_it_lost_without_a_controller) {
  const Settings settings{.working_hosts = 2, .hosts_per_replica = 2, .is_detached = true};
  const Job job(settings, {"a", "b"});
  for (const bool is_lost : {true, false}) {
    JobPolicy successor(settings, 0);
    for (const Change& record : job.records) successor.restore(record);
    successor.on_retired(job.replica(0), Outcome::failing);
    successor.take_effects(job.now);
    successor.on_attached(std::vector<Loss>(is_lost ? 1 : 0, {job.host("b")}));
    successor.take_effects(job.now);
    const Deployment& after = successor.deployment();
    BOOST_TEST(after.queue.size() == (is_lost ? 1U : 0U));
    BOOST_TEST((after.replicas.at(0).outcome == Outcome::abandoned) == !is_lost);
  }
}

BOOST_AUTO_TEST_CASE(a_replica_is_not_blamed_while_one_of_its_hosts_is_silent) {
  Job job({.working_hosts = 2, .hosts_per_replica = 2}, {"a", "b"});
  job.tick(2, "b");
  BOOST_TEST(job.retire(0, Outcome::failing).empty());
  BOOST_TEST(only<action::LogRetirement>(job.tick()).size() == 1U);
}

BOOST_AUTO_TEST_CASE(a_halt_waits_for_a_replica_that_writes_and_not_for_a_silent_one) {
  Job job(one_per_host(2), {"a", "b"});
  job.policy.halt();
  for (int ticks = 0; ticks < 30; ++ticks) {
    job.policy.on_writing(job.replica(0));
    BOOST_TEST(only<action::Halted>(job.tick()).empty());
  }
  BOOST_TEST(only<action::Halted>(job.retire(0, Outcome::left)).size() == 1U);
}

// Three replicas have committed step 5.
struct Leavers {
  Leavers() {
    for (ReplicaId id = 0; id < 3; ++id) handover.on_committed(id, 5);
  }

  std::map<ReplicaId, bool> at(Duration time, bool all_are_leaving = false) {
    std::map<ReplicaId, bool> orders;
    for (const auto& order :
         handover.decide([&](ReplicaId) { return all_are_leaving; }, Time{} + time)) {
      orders[order.replica] = order.must_write;
    }
    return orders;
  }

  Handover handover;
};

using Orders = std::map<ReplicaId, bool>;

BOOST_FIXTURE_TEST_CASE(replicas_that_leave_keep_their_state_until_one_has_saved_it, Leavers) {
  for (ReplicaId id = 0; id < 3; ++id) handover.on_leaving(id, 5, /*writes=*/id == 0);
  BOOST_TEST((at(0s).empty() && at(100s).empty()));
  handover.on_gone(0);
  BOOST_TEST((at(100s) == Orders{{1, true}}));
  handover.on_gone(1);  // Its disk was full.
  BOOST_TEST((at(101s) == Orders{{2, true}}));
}

BOOST_AUTO_TEST_CASE(a_replica_that_leaves_is_let_go_once_its_state_is_safe) {
  const auto with_one_leaving = [] {
    Leavers job;
    job.handover.on_leaving(2, 5, /*writes=*/false);
    BOOST_TEST(job.at(0s).empty());
    return job;
  };
  BOOST_TEST((with_one_leaving().at(3s) == Orders{{2, false}}));
  Leavers trained_on = with_one_leaving();
  trained_on.handover.on_committed(0, 7);
  BOOST_TEST((trained_on.at(0s) == Orders{{2, false}}));
  Leavers saved = with_one_leaving();
  saved.handover.on_checkpoint(5);
  BOOST_TEST((saved.at(0s, true) == Orders{{2, false}}));
  BOOST_TEST(with_one_leaving().at(3s, true).empty());
  BOOST_TEST((with_one_leaving().at(60s, true) == Orders{{2, true}}));
}

// A replica whose first trainer has been started.
struct Running {
  explicit Running(const Settings& settings = {}) : policy(settings, 100, 0, false) { step(); }

  std::vector<ReplicaPolicy::Action> step() { return policy.take_actions(now); }

  // The pause before the restart, or nothing if there is none.
  std::optional<Duration> fail(Cause cause = Cause::crash) {
    policy.on_fault(cause, false);
    const auto wakes = only<Wake>(step());
    const Duration pause = wakes.empty() ? Duration{} : wakes[0].delay;
    now += pause;
    step();
    return policy.is_running() ? std::optional(pause) : std::nullopt;
  }

  ReplicaPolicy policy;
  Time now;
};

BOOST_AUTO_TEST_CASE(restarts_back_off_and_run_out_unless_a_step_is_committed) {
  Running replica;
  replica.fail();
  replica.policy.on_committed(/*has_contributed=*/true);
  std::vector<Duration> pauses;
  while (const auto pause = replica.fail()) pauses.push_back(*pause);
  BOOST_TEST((pauses.size() == 10U && pauses.front() == 0s && pauses.back() == 2s));
  BOOST_TEST(std::ranges::is_sorted(pauses));
  BOOST_TEST(replica.policy.incarnation() == 112U);
}

BOOST_AUTO_TEST_CASE(a_replica_that_is_cut_off_gets_one_more_try_and_max_restarts_holds) {
  Running cut_off;
  BOOST_TEST((cut_off.fail(Cause::cut_off) && !cut_off.fail(Cause::cut_off)));
  Running limited({.max_restarts = 2});
  BOOST_TEST((limited.fail() && limited.fail() && !limited.fail()));
}

BOOST_AUTO_TEST_CASE(a_trainer_that_raises_is_fenced_at_once_and_may_finish_its_checkpoint) {
  Running replica;
  replica.policy.on_joined();
  replica.policy.on_fault(Cause::exception, false);
  const auto actions = replica.step();
  BOOST_TEST(only<ReplicaPolicy::ReportDeath>(actions).size() == 1U);
  BOOST_TEST(only<ReplicaPolicy::StopTrainer>(actions).empty());
  for (int ticks = 0; ticks < 100; ++ticks) {
    replica.policy.on_writer(0, /*is_done=*/false);
    replica.policy.tick({});
  }
  BOOST_TEST(only<ReplicaPolicy::StopTrainer>(replica.step()).empty());
  replica.policy.on_writer(0, /*is_done=*/true);
  BOOST_TEST(only<ReplicaPolicy::StartTrainer>(replica.step()).size() == 1U);
}

BOOST_AUTO_TEST_CASE(a_trainer_that_freezes_before_it_joins_is_restarted) {
  Running replica;
  for (int ticks = 0; ticks < 6; ++ticks) replica.policy.tick(0);
  const auto actions = replica.step();
  BOOST_TEST((only<Timeout>(actions).at(0).cause == Cause::silent));
  BOOST_TEST(only<ReplicaPolicy::StartTrainer>(actions).size() == 1U);
}

BOOST_AUTO_TEST_CASE(a_trainer_that_fails_on_a_host_with_notice_is_not_restarted_there) {
  Running replica;
  replica.policy.on_notice();
  replica.policy.on_fault(Cause::crash, false);
  BOOST_TEST((only<ReplicaPolicy::Retire>(replica.step()).at(0).outcome == Outcome::displaced));
}

BOOST_AUTO_TEST_CASE(a_lighthouse_is_given_up_only_if_it_dies_at_once_each_time) {
  const auto starts_if_it_lives = [](Duration life) {
    LighthousePolicy policy({});
    int starts = 0;
    Time now;
    for (policy.take_actions(now); policy.is_running() && starts < 50; ++starts) {
      policy.on_fault();
      const auto wakes = only<Wake>(policy.take_actions(now += life));
      if (!wakes.empty()) policy.take_actions(now += wakes[0].delay);
    }
    return starts;
  };
  BOOST_TEST(starts_if_it_lives(10ms) == 11);
  BOOST_TEST(starts_if_it_lives(5s) == 50);
}

// Whether each of these exceptions, given by step and time, shows a bug.
std::vector<bool> verdicts(const std::vector<std::pair<std::uint32_t, double>>& moments,
                           const std::optional<std::string>& gpu = {}) {
  BugDetector detector;
  std::vector<bool> found;
  for (const auto& [step, at] : moments) {
    const ReplicaId replica = gpu ? 0 : step % 4;
    const BugDetector::Position position{.step = step, .share = step};
    found.push_back(detector.add({"E", position, replica, "host", gpu, at}).has_value());
  }
  return found;
}

BOOST_AUTO_TEST_CASE(an_exception_is_a_bug_at_the_same_share_or_when_it_keeps_coming) {
  using Bugs = std::vector<bool>;
  BOOST_TEST((verdicts({{1, 0}, {2, 1}, {1, 2}, {2, 9999}}) == Bugs{false, false, true, false}));
  BOOST_TEST((verdicts({{0, 0}, {1, 1}, {2, 2}}) == Bugs{false, false, true}));
  BOOST_TEST((verdicts({{0, 0}, {1, 3600}, {2, 7200}}) == Bugs{false, false, false}));
  BOOST_TEST((verdicts({{1, 0}, {1, 1}}, "one GPU") == Bugs{false, false}));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace roost::test::of_recovery
