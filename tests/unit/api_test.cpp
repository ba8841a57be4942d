// The public C++ API, on real processes.

#include <atomic>
#include <boost/test/unit_test.hpp>
#include <csignal>
#include <numeric>
#include <thread>

#include "net/socket.hpp"
#include "roost/roost.hpp"
#include "support.hpp"

namespace roost::test::of_api {
namespace {

using namespace std::chrono_literals;

// NOLINTBEGIN(readability-convert-member-functions-to-static): messages call members.
struct Record {
  std::string name;
  std::map<int, std::vector<double>> series;
  auto fields() { return std::tie(name, series); }
};

class Worker {
 public:
  explicit Worker(int start) : seen_{start} {
    if (start < 0) throw std::runtime_error("a negative start");
  }
  void add(int value) { seen_.push_back(value); }
  const std::vector<int>& history() const { return seen_; }
  std::uint32_t rank() const { return current_rank().rank; }
  pid_t pid() const { return ::getpid(); }
  Record rename(Record record, std::string_view name) const {
    return {std::string(name), std::move(record.series)};
  }
  std::vector<float> doubled(std::vector<float> values) const {
    for (float& value : values) value *= 2;
    return values;
  }
  void fail() const { throw std::logic_error("on purpose"); }
  pid_t ask(const ActorMesh<Worker>& other) const { return other.call_one<&Worker::pid>().get(); }
  void flood(const ActorMesh<Worker>& self) const {
    for (;;) self.broadcast<&Worker::doubled>(std::vector<float>(1U << 20U));
  }

 private:
  std::vector<int> seen_;
};

Inbox<std::string>& notes() {
  static auto* const only = new Inbox<std::string>();
  return *only;
}

struct Log {
  void write(std::string note) const { notes().push(std::move(note)); }
};

class Owner {
 public:
  Owner(ActorMesh<Log> log, bool handles) : log_(std::move(log)), handles_(handles) {}
  std::vector<pid_t> child_pids() const { return children_.call<&Worker::pid>().get(); }
  bool supervise(const MeshFailure& failure) {
    log_.broadcast<&Log::write>(failure.report());
    return handles_;
  }
  void cleanup() { log_.call_one<&Log::write>("cleanup").get(); }

 private:
  ActorMesh<Log> log_;
  bool handles_;
  ActorMesh<Worker> children_ = this_host().spawn_procs({{"n", 2}}).spawn<Worker>("children", 0);
};
// NOLINTEND(readability-convert-member-functions-to-static)

template <typename Action>
std::string error_of(Fault kind, Action action) {
  try {
    action();
  } catch (const Error& error) {
    BOOST_CHECK_MESSAGE(error.kind() == kind, error.what());
    return error.what();
  }
  return "no error";
}

struct Job {
  Job() {
    on_unhandled_failure(
        [unowned = unowned](const MeshFailure& failure) { unowned->push(failure); });
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() { BOOST_CHECK(unowned->empty()); }

  std::shared_ptr<Inbox<MeshFailure>> unowned = std::make_shared<Inbox<MeshFailure>>();
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(api_test, Job)

BOOST_AUTO_TEST_CASE(calls_reach_slices_and_keep_their_order) {
  const auto procs = this_host().spawn_procs({{"rows", 2}, {"columns", 2}});
  const auto workers = procs.spawn<Worker>("workers", 0);
  BOOST_CHECK(workers.call<&Worker::rank>().get() == std::vector<std::uint32_t>({0, 1, 2, 3}));
  BOOST_CHECK(workers.slice("rows", 1).call<&Worker::rank>().get() ==
              std::vector<std::uint32_t>({0, 1}));
  // One goes through the agent and the other over a direct link.
  const auto last = workers.flatten("all").slice("all", 3);
  std::vector<int> expected(2000);
  std::iota(expected.begin(), expected.end(), 0);
  for (int value = 1; value < 2000; ++value)
    (value % 3 == 0 ? workers : last).broadcast<&Worker::add>(value);
  BOOST_CHECK(last.call_one<&Worker::history>().get() == expected);
  procs.stop().get();
}

BOOST_AUTO_TEST_CASE(structs_references_and_large_values_travel) {
  const auto procs = this_host().spawn_procs({{"n", 2}});
  const auto workers = procs.spawn<Worker>("workers", 0);
  const auto first = workers.slice("n", 0);
  const Record record = first.call_one<&Worker::rename>(Record{"old", {{7, {1.5}}}}, "new").get();
  BOOST_CHECK(record.name == "new" && record.series.at(7).at(0) == 1.5);
  BOOST_CHECK(first.call_one<&Worker::ask>(workers.slice("n", 1)).get() ==
              workers.call<&Worker::pid>().get().at(1));
  for (const float value : {1.0F, 3.0F}) {
    for (const auto& result : workers.call<&Worker::doubled>(std::vector(3'000'000, value)).get()) {
      BOOST_CHECK(result == std::vector(3'000'000, 2 * value));
    }
  }
  procs.stop().get();
}

BOOST_AUTO_TEST_CASE(an_exception_fails_the_actor_only_if_nobody_waits_for_it) {
  const auto worker = this_proc().spawn<Worker>("worker", 0);
  const auto fail = [&] { worker.call_one<&Worker::fail>().get(); };
  BOOST_CHECK(contains(error_of(Fault::raised, fail), "Worker::fail"));
  worker.broadcast<&Worker::fail>();
  BOOST_CHECK(contains(unowned->pop().cause, "on purpose"));
  BOOST_CHECK(contains(error_of(Fault::failed, fail), "on purpose"));
  worker.broadcast<&Worker::add>(1);
  BOOST_CHECK(contains(unowned->pop().cause, "undeliverable"));
  this_proc().spawn<Worker>("broken", -1);
  BOOST_CHECK(contains(unowned->pop().cause, "its constructor threw: a negative start"));
}

BOOST_AUTO_TEST_CASE(a_failure_climbs_until_it_is_handled) {
  const auto log = this_proc().spawn<Log>("log");
  const auto procs = this_host().spawn_procs();
  for (const bool handles : {true, false}) {
    const auto owner = procs.spawn<Owner>("owner", log, handles);
    const std::vector<pid_t> pids = owner.call_one<&Owner::child_pids>().get();
    ::kill(pids.at(1), SIGKILL);
    BOOST_CHECK(contains(notes().pop(), "Rank 1 of the mesh 'children'"));
    if (handles) owner.stop().get();
    BOOST_CHECK_EQUAL(notes().pop(), "cleanup");
    if (!handles) BOOST_CHECK_EQUAL(unowned->pop().mesh_name, "owner");
  }
  procs.stop().get();
}

BOOST_AUTO_TEST_CASE(references_work_again_after_a_restart_until_the_budget_is_spent) {
  const auto procs =
      this_host().spawn_procs({{"n", 2}}, "procs", RestartPolicy{.budget = 2, .backoff = 1ms});
  const auto workers = procs.spawn<Worker>("workers", 5);
  const auto victim = workers.slice("n", 1);
  for (int round = 0; round < 3; ++round) {
    workers.call<&Worker::add>(round).get();
    BOOST_CHECK(victim.call_one<&Worker::history>().get() == std::vector({5, round}));
    const pid_t pid = victim.call_one<&Worker::pid>().get();
    freeze(pid);
    const auto doomed = victim.call_one<&Worker::pid>();
    ::kill(pid, SIGKILL);
    const std::string error = error_of(Fault::failed, [&] { doomed.get(); });
    BOOST_CHECK_MESSAGE(contains(error, "SIGKILL"), "in round " << round << ": " << error);
  }
  BOOST_CHECK(contains(unowned->pop().cause, "restarted 2 times"));
  BOOST_CHECK(
      contains(error_of(Fault::failed, [&] { victim.call_one<&Worker::pid>().get(); }), "budget"));
  BOOST_CHECK(workers.slice("n", 0).call_one<&Worker::history>().get() ==
              std::vector({5, 0, 1, 2}));
  procs.stop().get();
}

BOOST_AUTO_TEST_CASE(an_actor_with_a_policy_of_its_own_starts_afresh_in_the_same_proc) {
  const auto procs = this_host().spawn_procs({{"n", 1}});
  const auto worker = procs.with_restart(RestartPolicy{.backoff = 1ms}).spawn<Worker>("worker", 5);
  const pid_t pid = worker.call_one<&Worker::pid>().get();
  worker.call_one<&Worker::add>(1).get();
  worker.broadcast<&Worker::fail>();
  BOOST_CHECK(worker.call_one<&Worker::history>().get() == std::vector({5}));
  BOOST_CHECK_EQUAL(worker.call_one<&Worker::pid>().get(), pid);
  procs.stop().get();
}

BOOST_AUTO_TEST_CASE(waiting_for_credit_in_a_cycle_is_an_error) {
  const auto worker = this_proc().spawn<Worker>("greedy", 0);
  const std::string error =
      error_of(Fault::raised, [&] { worker.call_one<&Worker::flood>(worker).get(); });
  BOOST_CHECK(contains(error, "greedy[0] -> greedy[0]"));
  worker.stop().get();
}

BOOST_AUTO_TEST_CASE(workers_serve_whoever_has_their_token) {
  const std::string token(32, 't');
  const std::vector addresses{net::fresh_unix_address(), net::fresh_unix_address()};
  const std::jthread first(run_worker, addresses[0], token);
  const std::jthread second(run_worker, addresses[1], token);
  BOOST_CHECK(contains(error_of(Fault::disconnected,
                                [&] { attach_to_workers({addresses[0]}, std::string(32, 'x')); }),
                       "refused"));

  const HostMesh hosts = attach_to_workers(addresses, token);
  const auto procs = hosts.spawn_procs({{"n", 2}});
  const auto workers = procs.spawn<Worker>("workers", 0).flatten("all");
  BOOST_CHECK(workers.slice("all", 0).call_one<&Worker::ask>(workers.slice("all", 3)).get() ==
              workers.call<&Worker::pid>().get().at(3));
  procs.stop().get();
  hosts.shutdown().get();
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_api
