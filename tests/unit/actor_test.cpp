// The runtime against the real host agent, with procs that run programs/echo.cpp.

#include <boost/test/unit_test.hpp>
#include <csignal>
#include <numeric>
#include <thread>

#include "actor/runtime.hpp"
#include "host/local_agent.hpp"
#include "support.hpp"

namespace roost::test::of_actor {
namespace {

using namespace actor;

bool exists(pid_t pid) { return ::kill(pid, 0) == 0; }

struct Controller {
  template <typename Poll>
  auto await(Poll poll) {
    for (const Time deadline = Clock::now() + patience; Clock::now() < deadline;) {
      if (auto result = poll()) return result;
      runtime.wait(*doorbell, patience);
    }
    throw std::runtime_error("nothing happened");
  }

  std::vector<std::optional<Answer>> finish(const CallPtr& call) {
    call->subscribe(doorbell);
    await([&] { return call->done(); });
    return call->answers();
  }

  std::string ask(const Destination& to, std::string_view question) {
    return std::string(
        finish(runtime.call(to, {}, Bytes::copy_of(question))).at(0).value().body.chars());
  }

  Failure next_failure() {
    runtime.subscribe(proc_mailbox, doorbell);
    return std::get<Failure>(await([&] { return runtime.take_alert(root_actor); }).value());
  }

  Destination spawn_procs(std::uint32_t count, const std::string& program) {
    Destination mesh{{random_id(), {agent.address()}, count}, std::vector<std::uint32_t>(count)};
    std::iota(mesh.ranks.begin(), mesh.ranks.end(), 0);
    runtime.spawn({.name = "procs", .members = mesh, .templates = {{{program}}}});
    return mesh;
  }

  Destination spawn(std::uint32_t count) {
    Destination mesh = spawn_procs(count, program_at("roost-echo"));
    mesh.mailbox = random_id();
    runtime.spawn({.name = "echoes", .members = mesh});
    return mesh;
  }

  static Destination only(Destination mesh, std::uint32_t rank) {
    mesh.ranks = {rank};
    return mesh;
  }

  net::Token token = net::Token::generate();
  host::LocalAgent agent{{{program_at("../roost-host")}, {}, {}}, token};
  Runtime runtime{agent.controller_setup()};
  std::shared_ptr<Doorbell> doorbell = std::make_shared<Doorbell>();
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(actor_test, Controller)

BOOST_AUTO_TEST_CASE(a_mesh_can_be_called_before_it_exists) {
  const auto answers = finish(runtime.call(spawn(4), {}, Bytes::copy_of("hello")));
  BOOST_REQUIRE(answers.size() == 4);
  for (const auto& answer : answers) BOOST_CHECK(answer.value().body.chars() == "hello");
}

BOOST_AUTO_TEST_CASE(a_death_reaches_the_owner_once_and_callers_every_time) {
  const Destination mesh = spawn(3);
  ::kill(std::stoi(ask(only(mesh, 1), "pid")), SIGKILL);
  const Failure failure = next_failure();
  BOOST_CHECK(failure.mesh_name == "echoes" && failure.index == 1 && failure.proc_died);
  BOOST_CHECK(contains(failure.cause, "SIGKILL"));
  BOOST_CHECK(contains(ask(only(mesh, 1), "hello"), "SIGKILL"));
  BOOST_CHECK(ask(only(mesh, 0), "hello") == "hello");
  BOOST_CHECK(!runtime.take_alert(root_actor));

  BOOST_CHECK(contains(ask(only(mesh, 2), "exit"), "exited with status 3"));
  BOOST_CHECK(next_failure().index == 2);
}

BOOST_AUTO_TEST_CASE(a_stop_is_no_failure_and_ends_even_a_frozen_proc) {
  Destination mesh = spawn(2);
  freeze(std::stoi(ask(only(mesh, 0), "pid")));
  mesh.mailbox = proc_mailbox;
  for (const auto& answer : finish(runtime.stop_procs(mesh, {}, {}))) {
    BOOST_CHECK_EQUAL(answer.value().body.chars(), "its process was stopped");
  }
  BOOST_CHECK(!runtime.take_alert(root_actor));
}

// The agent then reaps and reads its template's reports at the same time.
BOOST_AUTO_TEST_CASE(procs_start_while_others_die) {
  for (int round = 0; round < 200; ++round) {
    Destination mesh = spawn(6);
    for (const auto& answer : finish(runtime.call(mesh, {}, {}))) {
      BOOST_REQUIRE(answer.value().outcome == Outcome::returned);
    }
    mesh.mailbox = proc_mailbox;
    runtime.stop_procs(mesh, {}, {});
  }
}

BOOST_AUTO_TEST_CASE(a_program_that_cannot_start_fails_its_procs) {
  // Without actors: those spawned on a proc that is already dead are a further failure.
  spawn_procs(1, "/no/such/program");
  BOOST_CHECK(contains(next_failure().cause, "cannot start /no/such/program"));
  spawn_procs(1, "/bin/false");
  const std::string cause = next_failure().cause;
  BOOST_CHECK_MESSAGE(contains(cause, "/bin/false exited with status 1"), cause);
}

BOOST_AUTO_TEST_CASE(a_template_that_never_answers_does_not_hold_up_a_stop) {
  const Destination mesh{{random_id(), {agent.address()}, 1}, {0}};
  runtime.spawn({.name = "stuck", .members = mesh, .templates = {{{"/bin/sleep", "600"}}}});
  BOOST_CHECK(finish(runtime.stop_procs(mesh, {}, {})).at(0).value().outcome == Outcome::failed);
}

BOOST_AUTO_TEST_CASE(closing_a_full_port_frees_its_senders) {
  const Destination port{{runtime.self().id.mesh, {agent.address()}, 1}, {0}, runtime.open_port()};
  for (int round = 0; round < 3; ++round) {
    runtime.cast(port, {.kind = MessageKind::port}, pattern_of(net::credit_window));
    runtime.close_port(port.mailbox);
    BOOST_CHECK(runtime.has_credit(port, nullptr));
  }
}

BOOST_AUTO_TEST_CASE(the_agent_leaves_no_process_behind) {
  const Destination mesh = spawn(1);
  const pid_t proc = std::stoi(ask(mesh, "pid"));
  const pid_t daemon = std::stoi(ask(mesh, "daemon"));
  BOOST_REQUIRE(exists(proc) && exists(daemon));
  agent.stop();
  BOOST_CHECK(!exists(proc) && !exists(daemon));
}

BOOST_AUTO_TEST_CASE(a_full_mailbox_holds_up_its_senders_and_keeps_their_order) {
  const Destination port{{runtime.self().id.mesh, {agent.address()}, 1}, {0}, runtime.open_port()};
  const Bytes data = pattern_of(std::size_t{2} << 20U);
  std::size_t sent = 0;
  const auto send_one = [&] {
    runtime.cast(port, {.kind = MessageKind::port}, data.slice(0, 1'000'000 + sent++));
  };
  while (runtime.has_credit(port, nullptr)) send_one();
  BOOST_CHECK(sent == 17);

  const std::jthread sender([&] {
    const auto own = std::make_shared<Doorbell>();
    while (sent < 60) {
      if (runtime.has_credit(port, own)) {
        send_one();
      } else {
        runtime.wait(*own, patience);
      }
    }
  });
  runtime.subscribe(port.mailbox, doorbell);
  for (std::size_t i = 0; i < 60; ++i) {
    const auto delivery = await([&] { return runtime.take(port.mailbox); });
    BOOST_REQUIRE(delivery.value().body.size() == 1'000'000 + i);
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_actor
