// Participants and a lighthouse on real threads and sockets, with a model of plain floats.

#include <boost/test/unit_test.hpp>
#include <fstream>
#include <future>

#include "base/hash.hpp"
#include "base/overloaded.hpp"
#include "base/text.hpp"
#include "gpus.hpp"
#include "quorum/driver/lighthouse_server.hpp"
#include "replica/participant.hpp"
#include "support.hpp"
#include "tools/tree_sum.hpp"

namespace roost::test::of_replica {
namespace {

using namespace replica;
namespace task = quorum::task;

constexpr std::uint32_t shares = 5;
std::atomic<int> launched_early = 0;  // NOLINT(*-non-const-global-variables)

// One rank's shard.
struct Model {
  Model(std::uint32_t own_rank, std::size_t floats)
      : noise(noisy_floats(floats + 100, own_rank)), weights(floats) {}

  void write_gradient(std::uint32_t share, std::span<float> into, std::size_t begin,
                      std::size_t end) const {
    const float* own = &noise[hash_of({step, share}) % 100];
    const float* weight = weights.data();
    float* gradient = into.data();
    for (std::size_t i = begin; i < end; ++i) gradient[i] = own[i] - (weight[i] / 16);
  }

  void update(std::span<const float> sum) {
    std::ranges::transform(weights, sum, weights.begin(), std::plus());
    ++step;
  }

  void train_alone(std::uint64_t steps) {
    while (step < steps) {
      std::vector<Floats> leaves(shares, Floats(weights.size()));
      for (std::uint32_t share = 0; share < shares; ++share)
        write_gradient(share, leaves[share], 0, weights.size());
      update(pairwise_sum(std::move(leaves)));
    }
  }

  Floats noise;
  Floats weights;
  std::uint64_t step = 0;
};

// Drives a Participant as the Python loop does.
struct Trainer {
  // Does actions up to a Proceed or a Commit. Returns false if the trainer is to crash now.
  bool await() {
    for (bool waiting = true; waiting && !crashed;) {
      std::visit(Overloaded{[](const action::Idle&) {},
                            [](const task::Leave&) { throw std::runtime_error("asked to leave"); },
                            [&](const task::Bootstrap&) { member.bootstrapped(); },
                            [&](const action::Restore& action) { restore(action); },
                            [&](const action::SendSnapshot&) { send_snapshot(); },
                            [&](const task::Proceed&) { waiting = false; },
                            [&](const task::Compute& action) { compute(action.share); },
                            [&](const action::Reduce&) { member.reduce(model.step, note); },
                            [&](const task::HashWeights&) {
                              member.weights_hashed(checksum(weights().chars()));
                            },
                            [&](const action::Commit& action) {
                              commit(action);
                              waiting = false;
                            },
                            [](const quorum::Dismissal& out) {
                              throw std::runtime_error(describe(out.reason) + ": " + out.detail);
                            }},
                 member.next_action(patience));
    }
    return !crashed;
  }

  Bytes weights() const { return {nullptr, std::as_writable_bytes(std::span(model.weights))}; }
  void send_snapshot() {
    member.send_snapshot(Bytes::copy_of(std::to_string(model.step)),
                         {snapshot_sent = placed(weights(), gpu)});
  }

  void restore(const action::Restore& action) {
    std::ranges::copy(action.parts.at(0).floats(), model.weights.begin());
    model.step = std::stoull(std::string(action.head.chars()));
    member.restored();
  }

  // It writes in two halves, so that the first may be on its way while the second is written.
  void compute(std::uint32_t share) {
    const auto [vector, adds, is_lent] = member.open_addend(!gpu);
    const std::size_t floats = model.weights.size();
    if (pinned.empty()) pinned = device::at(gpu).allocate_pinned(vector.size());
    if (gradient.empty()) gradient = device::at(gpu).allocate(vector.size());
    for (const auto& [begin, end] : {std::pair(0UL, floats / 2), std::pair(floats / 2, floats)}) {
      crashed = begin > 0 && model.step + 1 == crash_step;
      if (crashed) {
        stream->finish();
        return;
      }
      model.write_gradient(share, pinned.floats(), begin, end);
      const std::size_t offset = begin * sizeof(float);
      const std::size_t size = (end - begin) * sizeof(float);
      const Bytes target = vector.slice(offset, size);
      if (is_lent) {
        member.lend({{{offset, {pinned.data() + offset, size}}}});
      } else if (adds) {
        stream->copy(gradient.slice(offset, size), pinned.slice(offset, size));
        stream->add(target, target, gradient.slice(offset, size), 0);
      } else {
        stream->copy(target, pinned.slice(offset, size));
      }
      const std::uint64_t sent = member.sum_path().nccl_bytes;
      member.filled(end, stream->id());
      if (end < floats && member.sum_path().nccl_bytes > sent) ++launched_early;
    }
    stream->finish();
    note += '+';
    member.computed(true, stream->id());
  }

  void commit(const action::Commit& action) {
    std::size_t notes = 0;
    for (const Ballot& voter : action.ballots) notes += voter.note.size();
    note.clear();
    if (notes != shares) throw std::runtime_error("a share's note is missing");
    member.wait_for_snapshot();
    model.update(device::on_host(action.sum).floats());
    voters = action.ballots.size();
  }

  Participant& member;
  Model& model;
  std::uint64_t crash_step = 0;
  std::optional<int> gpu;
  std::unique_ptr<device::Stream> stream = device::at(gpu).make_stream();
  Bytes pinned;
  Bytes gradient;
  std::string note;  // A character for each share of the round.
  Bytes snapshot_sent;
  bool crashed = false;
  std::size_t voters = 0;
};

struct Job {
  using Replica = std::vector<std::future<Model>>;

  void start_lighthouse() {
    lighthouse.reset();
    lighthouse.emplace(quorum::LighthouseSettings{.start_replicas = 3, .silence_timeout = patience},
                       quorum::ViewStore(folder.path()), net::any_loopback_port(), token);
    std::ofstream(folder.path() / "draft") << lighthouse.value().address();
    std::filesystem::rename(folder.path() / "draft", folder.path() / "address");
  }

  // Trains until two steps have had three voters after one that had not, or until `crash_step`.
  Model train(std::shared_ptr<RankGroup> group, quorum::MemberId id,
              std::uint64_t crash_step) const {
    Model model(group->rank(), floats);
    const auto gpu = place(id.replica + group->rank());
    Participant member(std::move(group),
                       {.id = id,
                        .lighthouse_file = folder.path() / "address",
                        .shares_memory = shares_memory(id.replica),
                        .config = {.shares = shares},
                        .floats = floats,
                        .gpu = gpu,
                        .nccl = nccl,
                        .timeout = patience},
                       token);
    Trainer trainer{member, model, crash_step, gpu};
    trainer.await();
    member.warmed();
    for (int full_steps = 0; full_steps < 2;) {
      member.enter();
      trainer.await();
      member.begin({.floats = floats, .in_lockstep = true});
      if (!trainer.await()) return model;
      if (trainer.voters == 3 && model.step >= first_crash) ++full_steps;
    }
    member.leave(true, patience);
    return model;
  }

  // The last rank is the one to crash.
  Replica start(quorum::MemberId id, std::uint64_t crash_step = 0) const {
    Replica replica;
    net::Address address = net::any_loopback_port();
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      auto group = std::make_shared<RankGroup>(rank, ranks, address, token);
      if (rank == 0) address = group->address();
      replica.push_back(std::async(std::launch::async, &Job::train, this, std::move(group), id,
                                   rank + 1 == ranks ? crash_step : 0));
    }
    return replica;
  }

  void crash_heal_and_compare() {
    start_lighthouse();
    std::array replicas{start({0, 1}, first_crash), start({1, 1}), start({2, 1})};
    BOOST_CHECK(replicas[0].back().get().step == first_crash - 1);
    if (ranks > 1) {
      BOOST_CHECK_EXCEPTION(replicas[0][0].get(), std::runtime_error, [](const auto& error) {
        return contains(error.what(), "rank 1 is gone");
      });
    }
    // A successor would wait the whole silence timeout for a member that it never hears from.
    start_lighthouse();
    lighthouse.value().report_death({0, 1});
    replicas[0] = start({0, 2});
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      Model alone(rank, floats);
      for (Replica& replica : replicas) {
        const Model model = replica[rank].get();
        if (alone.step == 0) alone.train_alone(model.step);
        BOOST_CHECK(model.step == alone.step && model.weights == alone.weights);
      }
    }
    for (;;) {
      const auto event = lighthouse.value().next_event(patience).value();
      if (!std::holds_alternative<quorum::Reason>(event)) continue;
      BOOST_CHECK(std::get<quorum::Reason>(event) == quorum::Reason::job_over);
      return;
    }
  }

  // Sums its replica number outside a round, and then again in a round that is not dealt.
  std::string average(std::uint32_t replica) const {
    Model model(0, 1);
    Participant member(std::make_shared<RankGroup>(0, 1, "", token),
                       {.id = {replica, 1},
                        .lighthouse_file = folder.path() / "address",
                        .config = {.shares = 1, .replays = false},
                        .floats = floats,
                        .gpu = place(replica),
                        .nccl = nccl},
                       token);
    Trainer trainer{member, model};
    trainer.await();
    member.enter();
    trainer.await();
    const Bytes outside =
        placed(vector_of(Floats(floats, static_cast<float>(replica))), place(replica));
    member.all_reduce(member.view()->epoch, outside, 0, false, std::nullopt);
    member.begin({.floats = floats, .dealt = false});
    device::copy(member.open_addend(false).vector, outside);
    member.filled(floats, 0);
    for (;;) {
      member.overlap(replica / 2, {});
      const Action action = member.next_action(patience);
      if (std::holds_alternative<task::HashWeights>(action)) member.weights_hashed(0);
      if (std::holds_alternative<action::Reduce>(action)) member.reduce(replica / 2, {});
      if (const auto* out = std::get_if<quorum::Dismissal>(&action)) return out->detail;
      if (const auto* commit = std::get_if<action::Commit>(&action))
        return text("{}", device::on_host(commit->sum).floats().back());
    }
  }

  static constexpr std::uint64_t first_crash = 3;
  std::uint32_t ranks = 1;
  std::size_t floats = 300'000;  // Enough for the all-reduce to overlap with the last share.
  bool (*shares_memory)(std::uint32_t replica) = [](std::uint32_t) { return true; };
  collective::NcclSettings nccl{.inbox_size = 1 << 19};
  TemporaryFolder folder;
  net::Token token = net::Token::generate();
  std::optional<quorum::LighthouseServer> lighthouse;
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(replica_test, Job)

BOOST_AUTO_TEST_CASE(a_crash_a_new_lighthouse_and_a_heal_leave_the_bits_unchanged) {
  const Calls moves("moves");
  crash_heal_and_compare();
  BOOST_CHECK(!has_double() || moves.count() > 0);
}

BOOST_AUTO_TEST_CASE(tcp_gives_the_same_bits_as_shared_memory_and_nccl) {
  nccl.is_allowed = false;
  shares_memory = [](std::uint32_t) { return false; };
  crash_heal_and_compare();
}

BOOST_AUTO_TEST_CASE(the_ranks_of_a_replica_fail_and_heal_as_one_over_mixed_routes) {
  ranks = 2;
  floats = 30'000;
  shares_memory = [](std::uint32_t replica) { return replica != 1; };
  crash_heal_and_compare();
}

BOOST_AUTO_TEST_CASE(the_ranks_of_a_replica_sum_while_they_compute, *with_double()) {
  ranks = 2;
  launched_early = 0;
  crash_heal_and_compare();
  BOOST_CHECK(launched_early > 0);
}

BOOST_AUTO_TEST_CASE(a_round_that_is_not_dealt_is_summed_again_without_a_diverged_replica) {
  start_lighthouse();
  const auto start_averaging = [this](std::uint32_t replica) {
    return std::async(std::launch::async, &Job::average, this, replica);
  };
  std::array results{start_averaging(0), start_averaging(1), start_averaging(2)};
  BOOST_CHECK(results[2].get() == "2 of 3 agree");
  BOOST_CHECK(results[0].get() == "6" && results[1].get() == "6");
}

BOOST_AUTO_TEST_CASE(a_lighthouse_that_no_member_tells_of_its_successor_still_steps_down) {
  quorum::LighthouseServer old({.silence_timeout = std::chrono::milliseconds(20)},
                               quorum::ViewStore(folder.path()), net::any_loopback_port(), token);
  start_lighthouse();
  BOOST_CHECK(fails_with(Fault::aborted, [&] { old.next_event(patience); }));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_replica
