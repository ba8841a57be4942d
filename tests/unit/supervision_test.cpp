// The actor runtime's decisions on restarts and on output, without processes.

#include "actor/supervision.hpp"

#include <boost/test/unit_test.hpp>

#include "actor/output/line_merger.hpp"
#include "base/overloaded.hpp"
#include "base/text.hpp"
#include "host/protocol/reply_merger.hpp"
#include "support.hpp"

namespace roost::test::of_supervision {
namespace {

using namespace actor;
using namespace std::chrono_literals;

constexpr std::uint64_t procs = 10;
constexpr MailboxId actors = 20;

struct Tree {
  void adopt(ActorId owner, MailboxId mailbox, std::vector<std::uint32_t> ranks,
             std::optional<RestartPolicy> restart = {}) {
    supervision.adopt(std::make_shared<MeshSpec>(
        MeshSpec{.owner = owner,
                 .name = mailbox == proc_mailbox ? "procs" : "actors",
                 .members = {{procs, {"host"}, 3}, std::move(ranks), mailbox},
                 .restart = restart}));
  }

  std::string effects() {
    std::string all;
    for (const Supervision::Effect& effect : supervision.take_effects()) {
      all += all.empty() ? "" : "; ";
      all += std::visit(
          Overloaded{[](const Failure& it) {
                       return text("tell {} of {} {}", it.owner, it.mesh_name, it.index);
                     },
                     [](const Supervision::Start& it) {
                       return text("start {} {}", it.mesh->name, it.index);
                     },
                     [](const Supervision::End& it) {
                       return text(
                           "{} {} {}", it.exit.kind == ExitKind::restarting ? "restart" : "give up",
                           it.mailbox == proc_mailbox ? "procs" : "actors", it.proc.id.rank);
                     },
                     [this](const Supervision::Restarting& it) {
                       return text("wait {} ms", (it.due - now) / 1ms);
                     }},
          effect);
    }
    return all;
  }

  std::string proc_down(std::uint32_t rank, bool may_return, bool requested = false) {
    supervision.proc_down({{procs, rank}, "died", requested, may_return}, now);
    return effects();
  }
  std::string actor_ended(std::uint32_t rank, ExitKind kind) {
    supervision.actor_ended({procs, rank}, {actors, {kind, "ended"}, kind == ExitKind::stopped},
                            now);
    return effects();
  }
  std::string pass(Duration time) {
    supervision.tick(now += time);
    return effects();
  }

  Supervision supervision;
  Time now;
};

std::vector<std::string> texts_of(const std::vector<PrintedLine>& lines) {
  std::vector<std::string> texts;
  texts.reserve(lines.size());
  for (const PrintedLine& line : lines) texts.push_back(line.text);
  return texts;
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(supervision_test, Tree)

BOOST_AUTO_TEST_CASE(each_owner_hears_of_a_death_once) {
  adopt(1, proc_mailbox, {0, 1, 2});
  adopt(2, actors, {1});
  adopt(1, actors + 1, {2});
  BOOST_CHECK_EQUAL(proc_down(1, false), "tell 1 of procs 1; tell 2 of actors 0");
  BOOST_CHECK_EQUAL(proc_down(1, false), "");
  BOOST_CHECK_EQUAL(proc_down(2, false), "tell 1 of actors 0");
  BOOST_CHECK(supervision.release_owned(2).empty());
  BOOST_CHECK(supervision.release_owned(1).size() == 1 && supervision.empty());
}

BOOST_AUTO_TEST_CASE(restarts_back_off_and_then_escalate) {
  adopt(1, actors, {0, 1}, RestartPolicy{.budget = 3, .backoff = 100ms, .max_backoff = 300ms});
  for (const auto pause : {100ms, 200ms, 300ms}) {
    BOOST_CHECK_EQUAL(actor_ended(0, ExitKind::failed), text("wait {} ms", pause.count()));
    BOOST_CHECK_EQUAL(pass(pause - 1ms), "");
    BOOST_CHECK_EQUAL(pass(1ms), "start actors 0");
  }
  BOOST_CHECK_EQUAL(actor_ended(1, ExitKind::failed), "wait 100 ms");
  BOOST_CHECK_EQUAL(actor_ended(0, ExitKind::failed), "give up actors 0; tell 1 of actors 0");
}

BOOST_AUTO_TEST_CASE(old_restarts_leave_the_budget) {
  adopt(1, actors, {0}, RestartPolicy{.budget = 1, .window = 10s});
  for (int round = 0; round < 3; ++round) {
    BOOST_CHECK_EQUAL(actor_ended(0, ExitKind::failed), "wait 100 ms");
    BOOST_CHECK_EQUAL(pass(11s), "start actors 0");
  }
}

BOOST_AUTO_TEST_CASE(a_whole_mesh_starts_again_only_when_all_of_it_has_ended) {
  adopt(1, proc_mailbox, {0, 1, 2}, RestartPolicy{.whole_mesh = true, .budget = 1});
  BOOST_CHECK_EQUAL(proc_down(1, true), "wait 100 ms; restart procs 0; restart procs 2");
  BOOST_CHECK_EQUAL(proc_down(0, true), "");  // It died by itself, in the same event.
  BOOST_CHECK_EQUAL(pass(1s), "");
  BOOST_CHECK_EQUAL(proc_down(2, true, true), "start procs 0; start procs 1; start procs 2");
}

BOOST_AUTO_TEST_CASE(an_actor_without_a_policy_stays_dead_on_a_proc_that_returns) {
  adopt(1, actors, {0, 1});
  BOOST_CHECK_EQUAL(proc_down(0, true, true), "give up actors 0; tell 1 of actors 0");
}

BOOST_AUTO_TEST_CASE(an_actor_cannot_restart_on_a_proc_that_is_gone) {
  adopt(1, actors, {0}, RestartPolicy{});
  BOOST_CHECK_EQUAL(actor_ended(0, ExitKind::failed), "wait 100 ms");
  BOOST_CHECK_EQUAL(proc_down(0, false), "tell 1 of actors 0");
  BOOST_CHECK_EQUAL(pass(1s), "");
}

BOOST_AUTO_TEST_CASE(a_stop_is_no_failure_and_calls_off_a_restart) {
  adopt(1, actors, {0, 1, 2}, RestartPolicy{});
  BOOST_CHECK_EQUAL(actor_ended(2, ExitKind::stopped), "");
  BOOST_CHECK_EQUAL(actor_ended(0, ExitKind::failed), "wait 100 ms");
  supervision.expect_end_of_procs(procs);
  BOOST_CHECK_EQUAL(pass(1s), "give up actors 0");
  BOOST_CHECK_EQUAL(proc_down(1, false, true), "");
  BOOST_CHECK(supervision.empty());
}

BOOST_AUTO_TEST_CASE(an_actor_that_is_being_stopped_stays_away_from_every_successor_of_its_proc) {
  adopt(1, actors, {0}, RestartPolicy{});
  supervision.expect_end_of_actors({{procs, {"host"}, 3}, {0}, actors});
  BOOST_CHECK_EQUAL(proc_down(0, true), "give up actors 0; tell 1 of actors 0");
  BOOST_CHECK_EQUAL(proc_down(0, true), "give up actors 0");
}

BOOST_AUTO_TEST_CASE(equal_lines_merge_and_each_rank_keeps_its_order) {
  LineMerger merger;
  for (const std::uint32_t rank : {0U, 1U, 2U, 5U})
    merger.add({1, "w", rank, false, {"a", "b", "b"}}, now);
  merger.add({1, "w", 7, false, {"b", "a"}}, now);
  BOOST_CHECK(merger.take_due(now).empty());
  BOOST_CHECK(texts_of(merger.take_due(merger.next_due().value())) ==
              std::vector<std::string>({"[w 0-2,5] a", "[w 0-2,5,7] b", "[w 0-2,5] b", "[w 7] a"}));
  merger.add({1, "w", 0, false, {"x", "x", "x"}}, now);
  BOOST_CHECK_EQUAL(merger.take_due(now + 1s).at(0).text, "[w 0, 3 times] x");
  merger.set_window(1, {});
  merger.add({1, "w", 0, false, {"x", "x"}}, now);
  BOOST_CHECK(merger.take_due(now).size() == 2);
}

BOOST_AUTO_TEST_CASE(a_hosts_replies_travel_together_unless_a_rank_fails) {
  host::ReplyMerger merger;
  const ProcRef caller{{1, 0}, "host"};
  const auto reply = [&](std::uint64_t call, std::uint32_t index, Outcome outcome) {
    return merger.add(caller, {call, {{index, outcome, 1}}}, Bytes::copy_of(std::to_string(index)));
  };
  for (const std::uint64_t call : {1U, 2U, 3U}) {
    merger.expect(caller, call, procs, 3);
    BOOST_CHECK(reply(call, 2, Outcome::returned).empty());
  }
  BOOST_CHECK(reply(1, 0, Outcome::raised).empty());
  BOOST_CHECK_EQUAL(reply(1, 1, Outcome::returned).at(0).body.chars(), "201");
  BOOST_CHECK_EQUAL(reply(2, 0, Outcome::failed).at(0).body.chars(), "20");
  BOOST_CHECK_EQUAL(merger.release(procs).at(0).body.chars(), "2");
  BOOST_CHECK_EQUAL(reply(3, 1, Outcome::returned).at(0).body.chars(), "1");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_supervision
