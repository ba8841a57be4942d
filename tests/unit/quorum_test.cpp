// The races that the protocol is built around, one at a time. tests/sim mixes them at random.

#include <boost/test/unit_test.hpp>
#include <fstream>
#include <set>
#include <thread>

#include "quorum/lighthouse.hpp"
#include "quorum/member.hpp"
#include "quorum/view_store.hpp"
#include "support.hpp"

namespace roost::test {
namespace {

using namespace quorum;
using namespace std::chrono_literals;
using Replicas = std::set<std::uint32_t>;

// Three replicas that have committed step 1. Messages move only when a test says so.
struct Script {
  Script() {
    for (const std::uint32_t replica : all) add_member(replica, 1);
    talk(old, all);
    offer_and_heal(all);
    compute(all);
    vote(all);
    talk(old, all);
    for (auto& [replica, member] : members) member.applied();
    BOOST_REQUIRE(step_of(2) == 1);
  }

  struct Tower {
    Lighthouse machine;
    int version;
  };

  Tower start() { return {Lighthouse({.start_replicas = 3}, "", stored, now), version}; }

  void add_member(std::uint32_t replica, std::uint64_t incarnation, std::string seed = "0") {
    members.erase(replica);
    members.emplace(replica,
                    Member({replica, incarnation}, {"", 6, {{"seed", std::move(seed)}}}, 1h, now));
  }

  // Until nothing changes: the lighthouse hears `speakers`, and only `listeners` hear it.
  void talk(Tower& tower, const Replicas& speakers, const Replicas& listeners) {
    for (int round = 0; round < 8; ++round) {
      for (const std::uint32_t replica : speakers) {
        members.at(replica).report_soon();
        if (auto report = members.at(replica).take_report(now))
          tower.machine.on_report(*report, now);
      }
      tower.machine.tick(now);
      const auto effects = tower.machine.take_effects(now);
      for (const auto& [id, directive] : effects.directives) {
        if (listeners.contains(id.replica)) members.at(id.replica).on_directive(directive, now);
      }
      removals.insert(removals.end(), effects.removals.begin(), effects.removals.end());
      if (!effects.store) continue;
      const bool swapped = tower.version++ == version;
      if (swapped) stored = *effects.store;
      version += swapped ? 1 : 0;
      tower.machine.on_stored(swapped, now);
    }
  }
  void talk(Tower& tower, const Replicas& replicas) { talk(tower, replicas, replicas); }

  void wait(Duration duration, Tower& tower, const Replicas& replicas) {
    for (const Time end = now + duration; now < end; now += 250ms) talk(tower, replicas);
  }

  void offer_and_heal(const Replicas& replicas) {
    for (const std::uint32_t replica : replicas) {
      if (wants<task::Offer>(replica)) members.at(replica).offered({});
    }
    talk(old, replicas);
    for (const std::uint32_t replica : replicas) {
      if (wants<task::Heal>(replica)) members.at(replica).healed(stored.view.epoch);
      if (wants<task::Offer>(replica)) members.at(replica).offered({});
    }
  }

  std::vector<std::uint32_t> compute(const Replicas& replicas) {
    std::vector<std::uint32_t> shares;
    for (const std::uint32_t replica : replicas) {
      while (wants<task::Compute>(replica)) {
        shares.push_back(std::get<task::Compute>(members.at(replica).next_task()).share);
        members.at(replica).computed(shares.back());
      }
    }
    return shares;
  }

  void vote(const Replicas& replicas) {
    for (const std::uint32_t replica : replicas) {
      members.at(replica).reduced(std::get<task::Reduce>(members.at(replica).next_task()).attempt);
    }
  }

  template <typename T>
  bool wants(std::uint32_t replica) {
    return std::holds_alternative<T>(members.at(replica).next_task());
  }
  std::uint64_t step_of(std::uint32_t replica) { return members.at(replica).state().value().step; }
  Dismissal dismissal_of(std::uint32_t replica) {
    return std::get<Dismissal>(members.at(replica).next_task());
  }

  const Replicas all{0, 1, 2};
  Time now;
  Record stored;
  int version = 0;
  Tower old = start();
  std::map<std::uint32_t, Member> members;
  std::vector<Removal> removals;
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(quorum_test, Script)

BOOST_AUTO_TEST_CASE(survivors_keep_their_work_and_take_over_the_rest) {
  compute(all);
  old.machine.on_death({1, 1}, now);
  talk(old, {0, 2});
  BOOST_CHECK(compute({0, 2}) == std::vector<std::uint32_t>({2, 3}));
}

BOOST_AUTO_TEST_CASE(one_is_told_to_commit_and_cut_off_and_the_others_never_hear) {
  compute(all);
  vote(all);
  talk(old, all, {0});
  BOOST_REQUIRE(step_of(0) == 2 && step_of(1) == 1);
  Tower successor = start();
  wait(6s, successor, {1, 2});
  BOOST_CHECK(members.at(1).state() == members.at(0).state());
  BOOST_CHECK(members.at(2).state() == members.at(0).state());
}

BOOST_AUTO_TEST_CASE(a_step_that_one_lacks_is_aborted_and_the_old_lighthouse_cannot_commit_it) {
  compute(all);
  vote({0, 1});
  talk(old, all);
  const Attempt doubtful = std::get<task::Reduce>(members.at(2).next_task()).attempt;
  Tower successor = start();
  wait(6s, successor, {1, 2});
  members.at(2).reduced(doubtful);
  talk(old, all);
  BOOST_CHECK(old.machine.deposed());
  BOOST_CHECK(step_of(0) == 1 && step_of(1) == 1 && step_of(2) == 1);
}

BOOST_AUTO_TEST_CASE(a_replaced_lighthouse_cannot_go_on_with_those_who_still_hear_it) {
  Tower successor = start();
  wait(6s, successor, {1, 2});
  wait(6s, old, {0});
  BOOST_CHECK(old.machine.deposed());
  BOOST_CHECK(stored.view.seats.size() == 2 && members.at(0).epoch() < stored.view.epoch);
}

BOOST_AUTO_TEST_CASE(a_frozen_member_is_out_when_it_returns) {
  wait(6s, old, {0, 1});
  talk(old, all);
  BOOST_CHECK(dismissal_of(2).reason == Reason::silent);
}

BOOST_AUTO_TEST_CASE(a_lighthouse_that_was_stopped_itself_evicts_nobody) {
  now += 1min;
  talk(old, {});
  talk(old, all);
  BOOST_CHECK(stored.view.seats.size() == 3);
}

BOOST_AUTO_TEST_CASE(the_hang_deadline_starts_when_another_is_ready) {
  wait(6min, old, all);
  BOOST_CHECK(stored.view.seats.size() == 3);
  compute({0, 1});
  wait(6min, old, all);
  BOOST_CHECK(dismissal_of(2).reason == Reason::hung);
  BOOST_CHECK(stored.view.seats.size() == 2);
}

BOOST_AUTO_TEST_CASE(the_last_holders_keep_their_seats_through_silence) {
  wait(1min, old, {});
  talk(old, all);
  BOOST_CHECK(stored.view.seats.size() == 3 && !stored.view.ending);
}

BOOST_AUTO_TEST_CASE(a_job_whose_holders_all_died_does_not_start_over) {
  for (const std::uint32_t replica : all) add_member(replica, 2);
  wait(1s, old, all);
  BOOST_CHECK(dismissal_of(0).reason == Reason::state_lost);
  add_member(0, 3);
  Tower successor = start();
  talk(successor, {0});
  BOOST_CHECK(dismissal_of(0).reason == Reason::state_lost);
}

BOOST_AUTO_TEST_CASE(a_joiner_that_differs_is_told_how) {
  add_member(3, 1, "7");
  talk(old, {3});
  BOOST_CHECK(dismissal_of(3).detail == "seed is 7 here and 0 in the job");
}

BOOST_AUTO_TEST_CASE(a_joiner_that_no_donor_can_serve_is_the_one_to_go) {
  const Replicas four{0, 1, 2, 3};
  add_member(3, 1);
  talk(old, four);
  compute(all);
  vote(all);
  talk(old, four);
  for (const std::uint32_t replica : all) members.at(replica).applied();
  offer_and_heal(all);
  for (int attempt = 0; attempt < 3; ++attempt) {
    talk(old, four);
    const auto heal = std::get<task::Heal>(members.at(3).next_task());
    members.at(3).unreachable(heal.epoch, heal.donor.member, "no descriptors");
    wait(1s, old, four);
  }
  BOOST_REQUIRE(removals.size() == 1);
  BOOST_CHECK(removals[0].member.replica == 3 && removals[0].detail == "no descriptors");
}

BOOST_AUTO_TEST_CASE(a_member_that_can_dial_nobody_is_the_one_to_go) {
  for (int attempt = 0; attempt < 3; ++attempt) {
    for (const std::uint32_t peer : {1U, 2U})
      members.at(0).unreachable(stored.view.epoch, {peer, 1}, "");
    wait(1s, old, all);
  }
  BOOST_CHECK(dismissal_of(0).reason == Reason::cut_off && stored.view.seats.size() == 2);
}

BOOST_AUTO_TEST_CASE(a_joiner_that_freezes_while_it_waits_is_reported_once) {
  add_member(3, 1);
  talk(old, {3});
  wait(20s, old, all);
  BOOST_REQUIRE(removals.size() == 1);
  BOOST_CHECK(removals[0].member.replica == 3 && removals[0].reason == Reason::silent);
}

BOOST_AUTO_TEST_CASE(a_member_that_freezes_as_the_others_finish_is_not_waited_for) {
  members.at(0).leave();
  members.at(1).leave();
  wait(6s, old, {0, 1});
  BOOST_CHECK(stored.view.ending == Reason::job_over);
}

BOOST_AUTO_TEST_CASE(below_the_minimum_only_those_who_want_another_step_time_out) {
  Tower strict{Lighthouse({.min_replicas = 3}, "", stored, now), version};
  members.at(0).leave();
  wait(11min, strict, all);
  BOOST_CHECK(stored.view.paused && !stored.view.ending);
  compute({1});
  BOOST_CHECK(wants<task::Wait>(1));
  wait(11min, strict, all);
  BOOST_CHECK(dismissal_of(1).reason == Reason::too_few_replicas);
}

BOOST_AUTO_TEST_CASE(neither_side_waits_for_the_other_for_ever) {
  wait(11min, old, {});
  BOOST_CHECK(stored.view.ending == Reason::state_lost);
  for (const Time end = now + 1h; now < end; now += 1s) members.at(0).tick(now);
  BOOST_CHECK(dismissal_of(0).reason == Reason::no_lighthouse);
}

BOOST_AUTO_TEST_CASE(gaps_go_to_those_with_the_fewest_shares) {
  const auto plan = fill_gaps(12, {{{0, 3}}, {}, {{9, 12}}});
  BOOST_CHECK(plan == std::vector<ShareList>({{{0, 4}}, {{4, 8}}, {{9, 12}, {8, 9}}}));
}

BOOST_AUTO_TEST_CASE(of_racing_writers_one_wins_each_version) {
  const TemporaryFolder folder;
  const ViewStore store(folder.path());
  std::atomic<std::uint64_t> wins = 0;
  {
    std::vector<std::jthread> writers(3);
    for (std::jthread& writer : writers) {
      writer = std::jthread([&] {
        for (int attempt = 0; attempt < 40; ++attempt) {
          auto [read_version, record] = store.load();
          ++record.term;
          if (store.compare_and_swap(read_version, record)) ++wins;
        }
      });
    }
  }
  const auto last = store.load();
  BOOST_CHECK(last.record.term == last.version && wins > 0 && wins <= last.version);
  // Version 1 has been pruned, so its name is free.
  BOOST_CHECK(last.version > 20 && !store.compare_and_swap(0, {}));
  BOOST_CHECK(store.load().version == last.version);

  std::ofstream(folder.path() / "1000.view") << "junk";
  BOOST_CHECK(fails_with(Fault::protocol, [&] { store.load(); }));
  std::filesystem::create_directory(folder.path() / "1001.view");
  BOOST_CHECK(fails_with(Fault::system, [&] { store.load(); }));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test
