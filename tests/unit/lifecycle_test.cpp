// An actor's life cycle and the search for deadlocks, without threads or processes.

#include "actor/lifecycle.hpp"

#include <boost/test/unit_test.hpp>

#include "actor/deadlocks.hpp"
#include "support.hpp"

namespace roost::test::of_lifecycle {
namespace {

using namespace actor;
using namespace std::chrono_literals;

struct Driver {
  Phase advance(const std::optional<std::string>& error = {}) {
    life.advance(error, {.children = 10s, .cleanup = 3s}, now);
    return life.phase();
  }
  bool ends_with(ExitKind kind, const std::string& cause) const {
    return life.exit() && life.exit()->kind == kind && life.exit()->cause == cause;
  }

  Lifecycle life;
  Time now;
  Exit stop{ExitKind::stopped, "enough"};
  Failure failure{.mesh_name = "children", .index = 2, .cause = "it crashed"};
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(lifecycle_test, Driver)

BOOST_AUTO_TEST_CASE(a_stopped_actor_stops_its_children_before_it_cleans_up) {
  BOOST_CHECK(advance() == Phase::running && !life.must_exit());
  life.request_exit(stop, {});
  BOOST_CHECK(std::holds_alternative<Exit>(life.take_alert().value()));
  BOOST_CHECK(advance("it was unwound") == Phase::stopping_children);
  BOOST_CHECK(!life.must_exit() && !life.take_alert());
  for (const Phase phase : {Phase::cleaning_up, Phase::releasing, Phase::ended}) {
    BOOST_CHECK(advance() == phase);
  }
  BOOST_CHECK(ends_with(ExitKind::stopped, "enough") && !life.deadline());
}

BOOST_AUTO_TEST_CASE(a_failed_constructor_skips_the_cleanup) {
  BOOST_CHECK(advance("no disk") == Phase::stopping_children);
  BOOST_CHECK(advance() == Phase::releasing);
  BOOST_CHECK(ends_with(ExitKind::failed, "no disk"));
}

BOOST_AUTO_TEST_CASE(the_first_failure_is_the_cause_and_hides_a_stop_that_was_not_seen) {
  advance();
  life.request_exit(stop, now + 1s);
  life.request_exit({ExitKind::failed, "first"}, now + 5s);
  advance("second");
  advance();
  BOOST_CHECK(advance("its cleanup raised") == Phase::releasing);
  BOOST_CHECK(ends_with(ExitKind::failed, "first\nAfter that, its cleanup raised"));
}

BOOST_AUTO_TEST_CASE(alerts_wait_for_the_constructor_and_for_each_other) {
  life.add_alert(failure);
  life.add_alert(Undeliverable{.name = "add", .cause = "it was stopped"});
  BOOST_CHECK(!life.has_alert() && !life.take_alert());
  advance();
  const Alert first = life.take_alert().value();
  BOOST_CHECK(!life.has_alert() && !life.take_alert());
  life.finish_alert(first, true, {}, now);
  life.finish_alert(life.take_alert().value(), false, "It raised.", now);
  BOOST_CHECK(life.must_exit());
  BOOST_CHECK(ends_with(ExitKind::failed,
                        "it sent an undeliverable message to add: it was stopped\nIt raised."));
}

BOOST_AUTO_TEST_CASE(an_exit_interrupts_the_handler_of_an_alert) {
  advance();
  life.add_alert(failure);
  const Alert alert = life.take_alert().value();
  life.request_exit(stop, now + 1s);
  BOOST_CHECK(life.must_exit());
  life.finish_alert(alert, false, "It was unwound.", now);
  BOOST_CHECK(ends_with(ExitKind::stopped, "enough"));
}

BOOST_AUTO_TEST_CASE(each_phase_of_an_exit_has_a_deadline) {
  advance();
  BOOST_CHECK(!life.overdue(now + 24h));
  life.request_exit(stop, now + 1s);
  BOOST_CHECK(!life.overdue(now) && life.overdue(now + 1s).value().kind == ExitKind::stopped);
  advance();
  BOOST_CHECK(!life.overdue(now + 10s) && life.overdue(now + 15s).value().kind == ExitKind::failed);
  advance();
  BOOST_CHECK(contains(life.overdue(now + 3s).value().cause, "longer than the limit of 3 s"));
  advance();
  BOOST_CHECK(!life.overdue(now + 3s) && life.overdue(now + 15s).value().cause == "enough");
}

BOOST_AUTO_TEST_CASE(a_probe_that_comes_back_names_the_cycle) {
  Deadlocks deadlocks({[](std::uint64_t) { return true; }, {}}, 0);
  const auto sent = [&] { return std::get<Deadlocks::Send>(deadlocks.take_effects().at(0)).probe; };
  deadlocks.note_wait(10, "left", {.ranks = {0}, .mailbox = 2}, 1);
  deadlocks.receive(20, sent());
  BOOST_CHECK(deadlocks.take_effects().empty());

  deadlocks.note_wait(20, "right", {.ranks = {0}, .mailbox = 1}, 2);
  deadlocks.receive(10, sent());
  deadlocks.receive(20, sent());
  BOOST_CHECK(contains(std::get<Deadlocks::Warning>(deadlocks.take_effects().at(0)).text,
                       "right -> left -> right"));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_lifecycle
