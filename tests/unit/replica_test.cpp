// Participants and a lighthouse on real threads and sockets, with a model of plain floats.

#include <boost/test/unit_test.hpp>
#include <future>

#include "base/hash.hpp"
#include "base/overloaded.hpp"
#include "quorum/lighthouse_server.hpp"
#include "replica/participant.hpp"
#include "support.hpp"
#include "tree_sum.hpp"

namespace roost::test {
namespace {

using namespace replica;

constexpr std::uint32_t shares = 7;
constexpr std::size_t floats = 30'000;

Floats gradient(const Floats& weights, std::uint64_t step, std::uint32_t share) {
  Floats values = noisy_floats(floats, hash_of({step, share}));
  for (std::size_t i = 0; i < floats; ++i) values[i] -= weights[i] / 16;
  return values;
}

void update(Floats& weights, std::span<const float> sum) {
  for (std::size_t i = 0; i < floats; ++i) weights[i] += sum[i];
}

Floats train_alone(std::uint64_t steps) {
  Floats weights(floats);
  for (std::uint64_t step = 1; step <= steps; ++step) {
    std::vector<Floats> leaves(shares);
    for (std::uint32_t share = 0; share < shares; ++share)
      leaves[share] = gradient(weights, step, share);
    update(weights, pairwise_sum(leaves));
  }
  return weights;
}

struct Job {
  struct Outcome {
    Floats weights = Floats(floats);
    std::uint64_t step = 0;
  };

  void start_lighthouse() {
    lighthouse.reset();
    lighthouse.emplace(quorum::LighthouseSettings{.start_replicas = 3, .silence_timeout = patience},
                       quorum::ViewStore(folder.path()), token);
  }

  // Trains up to `last_step`, or vanishes in the middle of `crash_step`.
  Outcome train(quorum::MemberId id, std::uint64_t crash_step) {
    Outcome state;
    Participant member({id, folder.path(), shares, floats, {}}, token);
    bool crashed = false;
    const Overloaded act{
        [](const turn::Idle&) {},
        [&](const turn::Begin& begin) { state.step = begin.step; },
        [&](const turn::Restore& restore) {
          std::ranges::copy(restore.parts.at(0).floats(), state.weights.begin());
          member.restored();
          if (restore.step > 0) last_step = restore.step + 5;
        },
        [&](const turn::Offer&) {
          member.offer({Bytes(nullptr, std::as_writable_bytes(std::span(state.weights)))});
        },
        [&](const turn::Compute& compute) {
          crashed = state.step + 1 == crash_step;
          std::ranges::copy(gradient(state.weights, state.step + 1, compute.share),
                            member.share_vector().floats().begin());
          member.computed(compute.share, std::to_string(compute.share));
        },
        [&](const turn::Commit& commit) {
          if (commit.step != ++state.step || commit.notes.at(shares - 1) != "6") {
            throw std::runtime_error("a step or a note is wrong");
          }
          update(state.weights, member.result().floats());
        },
        [](const quorum::Dismissal& out) { throw std::runtime_error(describe(out.reason)); }};
    while (!crashed && state.step < last_step) std::visit(act, member.next_turn(patience));
    if (!crashed) member.leave(patience);
    return state;
  }

  std::future<Outcome> start(quorum::MemberId id, std::uint64_t crash_step = 0) {
    return std::async(std::launch::async, &Job::train, this, id, crash_step);
  }

  TemporaryFolder folder;
  net::Token token = net::Token::generate();
  std::optional<quorum::LighthouseServer> lighthouse;
  std::atomic<std::uint64_t> last_step = UINT64_MAX;  // Set once a replica has healed.
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(replica_test, Job)

BOOST_AUTO_TEST_CASE(a_crash_a_new_lighthouse_and_a_heal_leave_the_bits_unchanged) {
  start_lighthouse();
  std::vector<std::future<Outcome>> replicas;
  replicas.push_back(start({1, 1}));
  replicas.push_back(start({2, 1}));
  BOOST_CHECK(start({0, 1}, 4).get().step == 3);
  start_lighthouse();
  replicas.push_back(start({0, 2}));

  for (auto& replica : replicas) {
    const Outcome outcome = replica.get();
    BOOST_CHECK(outcome.step == last_step);
    BOOST_CHECK(outcome.weights == train_alone(outcome.step));
  }
  std::optional<quorum::LighthouseServer::Event> event;
  do {
    event = lighthouse.value().next_event(patience);
  } while (std::holds_alternative<quorum::Removal>(event.value()));
  BOOST_CHECK(std::get<quorum::Reason>(event.value()) == quorum::Reason::job_over);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test
