// The races that the protocol is built around, one at a time. tests/sim mixes them at random.

#include <boost/test/unit_test.hpp>
#include <fstream>
#include <set>
#include <thread>

#include "quorum/driver/view_store.hpp"
#include "quorum/lighthouse.hpp"
#include "quorum/member.hpp"
#include "support.hpp"

namespace roost::test::of_quorum {
namespace {

using namespace quorum;
using namespace std::chrono_literals;
using Replicas = std::set<std::uint32_t>;

// Three replicas that have committed round 1 and begun the next. Messages move only when a test
// says so.
struct Scenario {
  explicit Scenario(JobConfig job = {.shares = 6}) : config(std::move(job)) {
    for (const std::uint32_t replica : all) add_member(replica, 1);
    exchange(old, all);
    advance({0});
    exchange(old, all);
    load_snapshot(1);
    load_snapshot(2);
    exchange(old, all);
    advance(all);
    train(all);
    BOOST_REQUIRE(round_of(2) == 1);
  }

  struct Leader {
    Lighthouse machine;
    int version;
  };

  Leader start() { return {Lighthouse({.start_replicas = 3}, stored, now), version}; }

  void add_member(std::uint32_t replica, std::uint64_t incarnation, std::size_t ranks = 1) {
    members.erase(replica);
    started.erase(replica);
    const JoinRequest join_request{.ranks = std::vector<collective::Endpoint>(ranks),
                                   .config = config};
    members.emplace(replica, Member({replica, incarnation}, join_request, 1h, now));
  }

  // Delivers messages until nothing changes. The lighthouse hears `senders`, and only `receivers`
  // hear the lighthouse.
  void exchange(Leader& leader, const Replicas& senders, const Replicas& receivers) {
    for (int round = 0; round < 8; ++round) {
      for (const std::uint32_t replica : senders) {
        members.at(replica).report_soon();
        if (auto report = members.at(replica).take_report(now))
          leader.machine.on_report(*report, now);
      }
      leader.machine.tick(now);
      const auto effects = leader.machine.take_effects(now);
      for (const auto& [id, directive] : effects.directives) {
        if (receivers.contains(id.replica)) members.at(id.replica).on_directive(directive, now);
      }
      removals.insert(removals.end(), effects.removals.begin(), effects.removals.end());
      pauses += effects.pauses.size();
      if (!effects.store) continue;
      const bool swapped = leader.version++ == version;
      if (swapped) stored = *effects.store;
      version += swapped ? 1 : 0;
      leader.machine.on_stored(swapped, now);
    }
  }
  void exchange(Leader& leader, const Replicas& replicas) { exchange(leader, replicas, replicas); }

  void wait(Duration duration, Leader& leader, const Replicas& replicas) {
    for (const Time end = now + duration; now < end; now += 250ms) exchange(leader, replicas);
  }

  // Does the tasks that lie between a commit and the next round's shares.
  void advance(const Replicas& replicas) {
    for (const std::uint32_t replica : replicas) {
      for (Member& member = members.at(replica);;) {
        if (wants<task::Bootstrap>(replica)) {
          member.bootstrapped();
        } else if (wants<task::SendSnapshot>(replica)) {
          member.snapshot_sent(task_of<task::SendSnapshot>(replica).transfers);
        } else if (wants<task::Apply>(replica)) {
          member.applied();
          member.enter();
        } else if (wants<task::Proceed>(replica)) {
          member.take_task();
          started.insert(replica).second ? member.enter() : member.begin({});
        } else {
          break;
        }
      }
    }
  }

  // Gives a learner the state that replica 0 has.
  void receive(std::uint32_t replica) {
    members.at(replica).received(task_of<task::Receive>(replica).transfer.id,
                                 members.at(0).state().value());
  }
  void load_snapshot(std::uint32_t replica) {
    receive(replica);
    members.at(replica).restored();
  }

  // Replica 3 comes, and the others commit a round, with which its state transfer begins.
  void add_learner() {
    add_member(3, 1);
    exchange(old, four);
    train(all, {3});
  }

  std::vector<std::uint32_t> compute(const Replicas& replicas) {
    std::vector<std::uint32_t> shares;
    for (const std::uint32_t replica : replicas) {
      while (wants<task::Compute>(replica)) {
        shares.push_back(task_of<task::Compute>(replica).share);
        members.at(replica).computed(shares.back(), true);
      }
    }
    return shares;
  }

  // Those in `flawed` have other weights than the rest.
  void vote(const Replicas& replicas, const Replicas& flawed = {}) {
    for (const std::uint32_t replica : replicas) {
      members.at(replica).weights_hashed();
      members.at(replica).reduced(task_of<task::Reduce>(replica).attempt, flawed.count(replica),
                                  !flawed.empty());
    }
  }

  void train(const Replicas& voters, Replicas learners = {}) {
    compute(voters);
    vote(voters);
    learners.insert(voters.begin(), voters.end());
    exchange(old, learners);
    advance(voters);
  }

  void kill(std::uint32_t replica, const Replicas& rest) {
    old.machine.on_death({replica, 1}, now);
    exchange(old, rest);
  }

  template <typename T>
  bool wants(std::uint32_t replica) {
    return std::holds_alternative<T>(members.at(replica).next_task());
  }
  template <typename T>
  T task_of(std::uint32_t replica) {
    return std::get<T>(members.at(replica).next_task());
  }
  std::uint64_t round_of(std::uint32_t replica) {
    return members.at(replica).state().value().round;
  }
  Dismissal dismissal_of(std::uint32_t replica) { return task_of<Dismissal>(replica); }

  const Replicas all{0, 1, 2};
  const Replicas four{0, 1, 2, 3};
  JobConfig config;
  Time now;
  ViewRecord stored;
  int version = 0;
  Leader old = start();
  std::map<std::uint32_t, Member> members;
  Replicas started;
  std::vector<Removal> removals;
  std::size_t pauses = 0;
};

struct Elastic : Scenario {
  Elastic() : Scenario({.shares = 6, .elastic = true}) {}
};

struct LocalSteps : Scenario {
  LocalSteps() : Scenario({.shares = 6, .elastic = true, .striped = false}) {}
};

struct NoReplay : Scenario {
  NoReplay() : Scenario({.shares = 6, .replays = false}) {}
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(quorum_test, Scenario)

BOOST_AUTO_TEST_CASE(survivors_keep_their_work_and_take_over_the_rest) {
  compute(all);
  kill(1, {0, 2});
  BOOST_CHECK(compute({0, 2}) == std::vector<std::uint32_t>({2, 3}));
}

BOOST_AUTO_TEST_CASE(one_is_told_to_commit_and_cut_off_and_the_others_never_hear) {
  compute(all);
  vote(all);
  exchange(old, all, {0});
  BOOST_REQUIRE(round_of(0) == 2 && round_of(1) == 1);
  Leader successor = start();
  wait(6s, successor, {1, 2});
  BOOST_CHECK(members.at(1).state() == members.at(0).state());
  BOOST_CHECK(members.at(2).state() == members.at(0).state());
}

BOOST_AUTO_TEST_CASE(a_round_that_one_lacks_is_aborted_and_the_old_lighthouse_cannot_commit_it) {
  compute(all);
  vote({0, 1});
  exchange(old, all);
  const Attempt doubtful = task_of<task::Reduce>(2).attempt;
  Leader successor = start();
  wait(6s, successor, {1, 2});
  members.at(2).reduced(doubtful, 0, false);
  exchange(old, all);
  BOOST_CHECK(old.machine.deposed());
  BOOST_CHECK(round_of(0) == 1 && round_of(1) == 1 && round_of(2) == 1);
}

BOOST_AUTO_TEST_CASE(a_replaced_lighthouse_cannot_go_on_with_those_who_still_hear_it) {
  Leader successor = start();
  wait(6s, successor, {1, 2});
  wait(6s, old, {0});
  BOOST_CHECK(old.machine.deposed());
  BOOST_CHECK(stored.view.voters.size() == 2 && members.at(0).epoch() < stored.view.epoch);
}

BOOST_AUTO_TEST_CASE(a_frozen_member_is_out_when_it_returns) {
  wait(6s, old, {0, 1});
  exchange(old, all);
  BOOST_CHECK(dismissal_of(2).reason == Reason::silent);
}

BOOST_AUTO_TEST_CASE(a_lighthouse_that_was_stopped_itself_evicts_nobody) {
  now += 1min;
  exchange(old, {});
  exchange(old, all);
  BOOST_CHECK(stored.view.voters.size() == 3);
}

BOOST_AUTO_TEST_CASE(the_hang_deadline_starts_when_another_is_ready) {
  wait(6min, old, all);
  BOOST_CHECK(stored.view.voters.size() == 3);
  compute({0, 1});
  wait(6min, old, all);
  BOOST_CHECK(dismissal_of(2).reason == Reason::hung);
  BOOST_CHECK(stored.view.voters.size() == 2);
}

BOOST_AUTO_TEST_CASE(the_last_holders_stay_voters_through_silence) {
  wait(1min, old, {});
  exchange(old, all);
  BOOST_CHECK(stored.view.voters.size() == 3 && !stored.view.ending);
}

BOOST_AUTO_TEST_CASE(a_job_whose_holders_all_died_is_bootstrapped_again_only_from_a_checkpoint) {
  for (const std::uint32_t replica : all) add_member(replica, 2);
  wait(1s, old, all);
  BOOST_CHECK(task_of<task::Bootstrap>(0).lost);
  add_member(0, 3);
  Leader successor = start();
  exchange(successor, all);
  BOOST_CHECK(task_of<task::Bootstrap>(0).lost);
}

BOOST_AUTO_TEST_CASE(a_joiner_that_differs_is_told_how) {
  add_member(3, 1, 2);
  config.settings = {{"seed", "7"}};
  add_member(4, 1);
  exchange(old, {3, 4});
  BOOST_CHECK(dismissal_of(3).detail == "a replica has 2 procs here and 1 in the job");
  BOOST_CHECK(dismissal_of(4).detail == "the job has no seed");
}

BOOST_FIXTURE_TEST_CASE(an_elastic_round_goes_on_without_the_shares_of_the_lost, Elastic) {
  kill(1, {0, 2});
  BOOST_CHECK(compute({0, 2}) == std::vector<std::uint32_t>({0, 1, 4, 5}));
}

BOOST_AUTO_TEST_CASE(
    a_learner_is_admitted_once_it_is_warm_without_shares_and_all_hash_their_weights) {
  add_learner();
  load_snapshot(3);
  exchange(old, four);
  BOOST_CHECK(stored.view.voters.size() == 3);
  members.at(3).warmed();
  exchange(old, four);
  advance(four);
  BOOST_CHECK(compute({3}).empty() && compute(all).size() == 6);
  BOOST_CHECK(wants<task::HashWeights>(0) && wants<task::HashWeights>(3));
  train(four);
  BOOST_CHECK(compute({3}).size() == 1 && wants<task::Reduce>(3) && pauses == 0);
}

BOOST_AUTO_TEST_CASE(a_learner_whose_donors_hear_of_its_admission_first_is_not_lost) {
  add_learner();
  load_snapshot(3);
  members.at(3).warmed();
  members.at(3).take_task();
  members.at(3).begin({});  // This round has no entry point, so no other transfer can begin.
  exchange(old, four, all);
  members.at(3).transfer_failed(task_of<task::Receive>(3).transfer.id, "a donor has hung up");
  BOOST_CHECK(wants<task::Wait>(3));
  exchange(old, four);
  BOOST_CHECK(wants<task::HashWeights>(3));
}

BOOST_AUTO_TEST_CASE(a_transfer_waits_for_its_donors_to_prepare_and_training_does_not) {
  add_member(3, 1);
  exchange(old, four);
  BOOST_REQUIRE(members.at(1).expects_transfer());
  members.at(1).set_preparing(true);
  for (int round = 0; round < 3; ++round) train(all, {3});
  BOOST_CHECK(wants<task::Wait>(3));
  members.at(1).set_preparing(false);
  train(all, {3});
  BOOST_CHECK(wants<task::Receive>(3) && !members.at(1).expects_transfer());
}

BOOST_AUTO_TEST_CASE(only_a_warm_learner_that_moves_and_does_not_gain_is_waited_for) {
  add_learner();
  load_snapshot(3);
  Member& learner = members.at(3);
  learner.take_task();
  for (int round = 0; round < 20; ++round) train(all, {3});
  learner.warmed();
  for (int round = 0; round < 20; ++round) train(all, {3});
  for (int round = 0; round < 9; ++round) {
    BOOST_REQUIRE(wants<task::Compute>(0));
    learner.begin({});
    learner.received(task_of<task::Receive>(3).transfer.id, learner.state().value().next(0));
    learner.replayed();
    exchange(old, {3});
    train(all, {3});
  }
  BOOST_CHECK(wants<task::Wait>(0));
  wait(6min, old, four);
  BOOST_CHECK(dismissal_of(3).reason == Reason::hung && wants<task::Proceed>(0) && pauses == 1);
}

BOOST_AUTO_TEST_CASE(a_learner_that_overflows_whenever_it_loads_is_waited_for_the_third_time) {
  add_learner();
  Member& learner = members.at(3);
  learner.warmed();
  for (int transfer = 0; transfer < 2; ++transfer) {
    train(all, {3});
    BOOST_REQUIRE(wants<task::Compute>(0));
    learner.transfer_failed(task_of<task::Receive>(3).transfer.id, "");
    exchange(old, four);
    train(all, {3});
  }
  BOOST_CHECK(wants<task::Wait>(0));
  load_snapshot(3);
  exchange(old, four);
  BOOST_CHECK(stored.view.voters.size() == 4 && pauses == 1);
}

BOOST_AUTO_TEST_CASE(a_learner_that_overflows_before_it_can_warm_up_is_waited_for_the_next_time) {
  add_learner();
  members.at(3).transfer_failed(task_of<task::Receive>(3).transfer.id, "");
  exchange(old, four);
  train(all, {3});
  BOOST_CHECK(wants<task::Wait>(0));
  load_snapshot(3);
  exchange(old, four);
  BOOST_CHECK(stored.view.voters.size() == 4 && pauses == 1);
}

BOOST_AUTO_TEST_CASE(a_learner_that_was_restarted_for_an_overflow_is_waited_for_until_admitted) {
  const auto restart = [&](std::uint64_t incarnation) {
    old.machine.on_death({3, incarnation - 1}, now);
    exchange(old, all);
    add_member(3, incarnation);
    exchange(old, four);
    train(all, {3});
  };
  add_learner();
  members.at(3).transfer_failed(task_of<task::Receive>(3).transfer.id, "");
  exchange(old, four);
  restart(2);
  BOOST_REQUIRE(wants<task::Wait>(0));
  load_snapshot(3);
  exchange(old, four);
  BOOST_REQUIRE(stored.view.voters.size() == 4);
  advance(all);
  restart(3);
  BOOST_CHECK(wants<task::Compute>(0) && pauses == 1);
}

BOOST_AUTO_TEST_CASE(a_learner_whose_link_fails_after_an_overflow_is_not_waited_for_again) {
  add_learner();
  for (const char* error : {"", "no bytes for 60 s"}) {
    members.at(3).transfer_failed(task_of<task::Receive>(3).transfer.id, error);
    exchange(old, four);
    advance(all);
    train(all, {3});
  }
  BOOST_CHECK(wants<task::Compute>(0) && pauses == 1);
}

BOOST_FIXTURE_TEST_CASE(a_learner_that_cannot_replay_is_waited_for_at_once, NoReplay) {
  add_learner();
  BOOST_CHECK(wants<task::Wait>(0));
  members.at(0).suspend_deadline(true);  // The learner is not to blame for this time.
  wait(6min, old, four);
  members.at(0).suspend_deadline(false);
  load_snapshot(3);
  exchange(old, four);
  BOOST_CHECK(wants<task::Proceed>(0) && !task_of<task::Proceed>(3).replaying && pauses == 1);
}

BOOST_AUTO_TEST_CASE(a_learner_that_no_donor_can_dial_is_the_one_to_go) {
  add_learner();
  for (int attempt = 0; attempt < 4; ++attempt) {
    const StateTransfer transfer = task_of<task::Receive>(3).transfer;
    members.at(transfer.donors.back().replica).transfer_undelivered({transfer.id, "no route"});
    exchange(old, four);
    train(all, {3});
  }
  BOOST_REQUIRE(removals.size() == 1);
  BOOST_CHECK(removals[0].member.replica == 3 && dismissal_of(3).detail == "no route");
}

BOOST_AUTO_TEST_CASE(a_minority_with_other_weights_is_removed_and_a_tie_ends_the_job) {
  compute(all);
  vote(all, {1});
  exchange(old, all);
  BOOST_CHECK(dismissal_of(1).reason == Reason::diverged && round_of(0) == 1);
  compute({0, 2});
  vote({0, 2}, {2});
  exchange(old, all);
  BOOST_CHECK(dismissal_of(0).reason == Reason::no_majority);
}

BOOST_AUTO_TEST_CASE(a_successor_does_not_commit_the_part_of_a_diverged_member_that_is_gone) {
  compute(all);
  vote(all, {1});
  Leader successor = start();
  wait(6s, successor, {0, 2});
  BOOST_CHECK(round_of(0) == 1 && compute({0, 2}).size() == 2);
}

BOOST_AUTO_TEST_CASE(a_diverged_member_is_not_waited_for_when_the_majority_has_died) {
  compute(all);
  vote(all, {1});
  exchange(old, {0, 2});
  for (const std::uint32_t replica : {0U, 2U}) old.machine.on_death({replica, 1}, now);
  exchange(old, {1});
  BOOST_CHECK(stored.view.lost && dismissal_of(1).reason == Reason::diverged);
}

BOOST_FIXTURE_TEST_CASE(a_round_that_goes_on_during_a_pause_keeps_its_deadline, LocalSteps) {
  Leader strict{Lighthouse({.min_replicas = 4}, stored, now), version};
  compute({0, 1});
  wait(6min, strict, all);
  BOOST_CHECK(stored.view.paused && dismissal_of(2).reason == Reason::hung);
}

BOOST_AUTO_TEST_CASE(a_lighthouse_that_hears_only_a_minority_gives_a_successor_time) {
  Leader cautious{Lighthouse({.isolation_timeout = 15s}, stored, now), version};
  exchange(cautious, all);
  wait(19s, cautious, {0});
  BOOST_CHECK(stored.view.voters.size() == 3);
  wait(2s, cautious, {0});
  BOOST_CHECK(stored.view.voters.size() == 1);
}

BOOST_AUTO_TEST_CASE(a_majority_that_falls_silent_one_by_one_is_not_removed_one_by_one) {
  Leader cautious{Lighthouse({.isolation_timeout = 15s}, stored, now), version};
  exchange(cautious, all);
  wait(1s, cautious, {0, 1});
  wait(10s, cautious, {0});
  BOOST_CHECK(stored.view.voters.size() == 3 && cautious.machine.may_be_isolated());
  exchange(cautious, {0, 1});
  BOOST_CHECK(stored.view.voters.size() == 2 && !cautious.machine.may_be_isolated());
}

BOOST_AUTO_TEST_CASE(no_deadline_runs_for_a_member_that_suspends_it_or_from_an_idle_one) {
  compute(all);
  vote(all);
  exchange(old, all);
  for (auto& [replica, member] : members) member.applied();
  members.at(0).begin({.dealt = false, .idle = true});
  wait(6min, old, all);
  members.at(1).set_blocked(true);
  members.at(2).suspend_deadline(true);
  wait(6min, old, all);
  BOOST_CHECK(removals.empty());
  members.at(2).suspend_deadline(false);
  wait(6min, old, all);
  BOOST_CHECK(removals.size() == 1 && dismissal_of(2).reason == Reason::hung);
}

BOOST_AUTO_TEST_CASE(a_replica_with_a_silent_rank_is_removed_and_the_rank_named) {
  members.at(1).set_silent_rank(5);
  exchange(old, all);
  BOOST_CHECK(dismissal_of(1).reason == Reason::silent && dismissal_of(1).detail == "rank 5");
}

BOOST_AUTO_TEST_CASE(one_that_leaves_early_ends_its_round_first_and_does_not_finish_the_job) {
  for (auto& [replica, member] : members) member.ask_to_leave();
  train(all);
  BOOST_CHECK(round_of(0) == 2 && wants<task::Leave>(0));
  for (auto& [replica, member] : members) member.leave(Leaving::early);
  exchange(old, all);
  BOOST_CHECK(stored.view.lost && !stored.view.ending);
}

BOOST_AUTO_TEST_CASE(a_member_that_can_dial_nobody_is_the_one_to_go) {
  for (int attempt = 0; attempt < 3; ++attempt) {
    for (const std::uint32_t peer : {1U, 2U})
      members.at(0).unreachable(stored.view.epoch, {peer, 1}, "");
    wait(1s, old, all);
  }
  BOOST_CHECK(dismissal_of(0).reason == Reason::cut_off && stored.view.voters.size() == 2);
}

BOOST_AUTO_TEST_CASE(a_joiner_that_freezes_while_it_waits_is_reported_once) {
  add_member(3, 1);
  exchange(old, {3});
  wait(20s, old, all);
  BOOST_REQUIRE(removals.size() == 1);
  BOOST_CHECK(removals[0].member.replica == 3 && removals[0].reason == Reason::silent);
}

BOOST_AUTO_TEST_CASE(a_member_that_freezes_as_the_others_finish_is_not_waited_for) {
  members.at(0).leave(Leaving::finished);
  members.at(1).leave(Leaving::finished);
  wait(6s, old, {0, 1});
  BOOST_CHECK(stored.view.ending == Reason::job_over);
}

BOOST_AUTO_TEST_CASE(below_the_minimum_only_those_who_want_another_step_time_out) {
  compute(all);
  vote(all);
  exchange(old, all);
  Leader strict{Lighthouse({.min_replicas = 3}, stored, now), version};
  members.at(0).leave(Leaving::finished);
  wait(11min, strict, all);
  BOOST_CHECK(stored.view.paused && !stored.view.ending);
  advance({1});
  BOOST_CHECK(wants<task::Wait>(1));
  wait(11min, strict, all);
  BOOST_CHECK(dismissal_of(1).reason == Reason::too_few_replicas);
}

BOOST_AUTO_TEST_CASE(neither_side_waits_for_the_other_for_ever) {
  wait(11min, old, {});
  BOOST_CHECK(stored.view.lost && stored.view.voters.empty());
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

}  // namespace roost::test::of_quorum
