// All-reduces of vectors on GPUs. With too few GPUs, the sums are staged through the host.

#include <random>

#include "collective/all_reducer.hpp"
#include "collective/launch_order.hpp"
#include "gpus.hpp"
#include "support.hpp"
#include "tools/tree_sum.hpp"

namespace roost::test::of_gpu_collective {
namespace {

using namespace collective;
using namespace std::chrono_literals;

constexpr int nccl_system_error = 2;

void await(const std::function<bool()>& condition) {
  for (const Time deadline = Clock::now() + patience; !condition(); std::this_thread::yield()) {
    BOOST_REQUIRE(Clock::now() < deadline);
  }
}

struct Rank {
  Rank(net::EventLoop& loop, const net::Token& token, std::optional<int> own_gpu,
       const NcclSettings& settings)
      : gpu(own_gpu),
        all_reducer(loop, net::any_loopback_port(), token, true, [](auto&&...) {}, {}, settings) {
    all_reducer.start();
  }

  std::optional<int> gpu;
  AllReducer all_reducer;
  ReduceArgs args;
  InputProgress input;
  std::future<std::vector<Bytes>> notes;
};

struct Ring {
  Ring() = default;
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() {
    stop.request_stop();
    for (Rank& rank : ranks) rank.notes = {};
    loop.stop();
  }

  void add(std::size_t count) {
    for (; count > 0; --count) ranks.emplace_back(loop, token, place(ranks.size()), settings);
  }

  // Begins an epoch with the first `count` ranks.
  void enter(std::size_t count) {
    size = static_cast<std::uint32_t>(count);
    attempt = {attempt.epoch + 1};
    stop = {};
    std::vector<Endpoint> endpoints;
    endpoints.reserve(count);
    for (std::size_t i = 0; i < count; ++i) endpoints.push_back(ranks[i].all_reducer.endpoint());
    for (std::size_t i = 0; i < count; ++i) ranks[i].all_reducer.enter(attempt.epoch, endpoints);
  }

  // Gives each share to a rank, or with `some_absent` perhaps to none.
  void deal(std::uint32_t shares, std::size_t floats, bool some_absent = false) {
    std::vector<Floats> leaves(shares);
    for (Rank& rank : ranks) {
      rank.args = {shares, {}, placed(vector_of(Floats(floats, 7)), rank.gpu), false, true};
    }
    for (std::uint32_t share = 0; share < shares; ++share) {
      if (some_absent && random() % 3 == 0) continue;
      Rank& rank = ranks[random() % size];
      leaves[share] = noisy_floats(floats, random());
      rank.args.nodes[{share, share + 1}] = placed(vector_of(leaves[share]), rank.gpu);
    }
    expected = pairwise_sum(leaves);
    expected.resize(floats);
  }

  void deal_in_place(std::size_t floats, bool quantized = false) {
    std::vector<Floats> leaves;
    for (std::uint32_t index = 0; index < size; ++index) {
      const Bytes vector =
          placed(vector_of(leaves.emplace_back(noisy_floats(floats, random()))), ranks[index].gpu);
      ranks[index].args = {size, {{{index, index + 1}, vector}}, vector, quantized, true};
    }
    expected = pairwise_sum(leaves);
  }

  void start(bool input_ready = true) {
    ++attempt.round;
    for (std::uint32_t index = 0; index < size; ++index) {
      Rank& rank = ranks[index];
      rank.input.size = input_ready ? rank.args.result.size() : 0;
      rank.input.note = Bytes::copy_of(std::to_string(index));
      rank.input.has_note = true;
      rank.notes = std::async(std::launch::async, &AllReducer::all_reduce, &rank.all_reducer,
                              AllReducer::Call{attempt, 0, index, rank.args}, std::cref(rank.input),
                              stop.get_token());
    }
  }

  void check() {
    for (std::uint32_t index = 0; index < size; ++index) {
      BOOST_REQUIRE(ranks[index].notes.wait_for(patience) == std::future_status::ready);
      const auto notes = ranks[index].notes.get();
      BOOST_CHECK(notes.size() == size && notes.back().chars() == std::to_string(size - 1));
      BOOST_CHECK(same_bits(device::on_host(ranks[index].args.result), expected));
    }
  }

  // Returns whether NCCL moved anything.
  bool sum() {
    const std::uint64_t before = sent_by_nccl();
    start();
    check();
    return sent_by_nccl() > before;
  }

  std::uint64_t sent_by_nccl() const {
    std::uint64_t sent = 0;
    for (const Rank& rank : ranks) sent += rank.all_reducer.path().nccl_bytes;
    return sent;
  }

  bool all_fail_with(Fault kind) {
    return std::all_of(ranks.begin(), ranks.begin() + size,
                       [&](Rank& rank) { return fails_with(kind, [&] { rank.notes.get(); }); });
  }

  // The inbox is small, so that a sum takes many phases.
  NcclSettings settings{.timeout = patience, .abort_timeout = patience, .inbox_size = 1 << 18};
  net::EventLoop loop{"test"};
  net::Token token = net::Token::generate();
  std::deque<Rank> ranks;
  std::uint32_t size = 0;
  Attempt attempt;
  std::stop_source stop;
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed)
  Floats expected;
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(gpu_collective_test, Ring)

BOOST_AUTO_TEST_CASE(the_bits_are_those_of_the_tree_whoever_has_the_shares) {
  add(4);
  for (std::uint32_t seed = 0; seed < 40; ++seed) {
    BOOST_TEST_INFO_SCOPE("seed " << seed);
    random.seed(seed);
    const Calls connections("setup");
    if (seed % 10 == 0) enter(1 + (seed / 10));
    deal(static_cast<std::uint32_t>(1 + (random() % 12)),
         1 + (random() % (seed % 4 == 0 ? 50 : 50'000)), seed % 2 == 1);
    sum();
    sum();  // The nodes are as they were.
    deal_in_place(1 + (random() % 100'000));
    // The ranks are threads, which NCCL takes only if each has a GPU of its own.
    const bool must_share = size > device::survey().gpus.size();
    BOOST_CHECK(sum() == (size > 1 && !must_share));
    BOOST_CHECK(!must_share ||
                ranks[0].all_reducer.path().why_staged == "two replicas share a GPU");
    if (!has_double()) continue;
    BOOST_CHECK(std::cmp_equal(connections.count(), seed % 10 == 0 && size > 1 ? size : 0));
  }
}

BOOST_AUTO_TEST_CASE(staging_gives_the_same_bits_if_one_rank_may_not_use_nccl_or_two_share_a_gpu) {
  add(2);
  ranks.emplace_back(loop, token, place(0), settings);
  settings.is_allowed = false;
  add(1);
  for (const std::size_t count : {3UL, 4UL}) {
    enter(count);
    deal(7, 300'001);
    BOOST_CHECK(!sum());
    deal_in_place(9);
    BOOST_CHECK(!sum());
    BOOST_CHECK(contains(ranks[1].all_reducer.path().why_staged.value(),
                         count == 3 ? "share a GPU" : "ROOST_NCCL is 0"));
  }
}

BOOST_AUTO_TEST_CASE(a_communicator_outlives_ranks_of_other_hosts, *with_double()) {
  for (const char* host : {"a", "b", "c", "c"}) {
    settings.host = host;
    add(1);
  }
  enter(4);
  deal(6, 100'000);
  BOOST_CHECK(sum());
  const Calls connections("setup");
  size = 3;  // The fourth never joins this sum, so it has launched nothing when it is stopped.
  start();
  stop.request_stop();
  BOOST_CHECK(all_fail_with(Fault::aborted));
  for (const auto& [first, count, connected] : {std::array{1UL, 3UL, 0UL}, {1UL, 2UL, 2UL}}) {
    std::vector<Endpoint> endpoints;
    endpoints.reserve(count);
    for (std::size_t i = 0; i < count; ++i)
      endpoints.push_back(ranks[first + i].all_reducer.endpoint());
    attempt = {attempt.epoch + 1};
    std::vector<Floats> leaves;
    for (std::uint32_t index = 0; index < count; ++index) {
      Rank& rank = ranks[first + index];
      rank.all_reducer.enter(attempt.epoch, endpoints);
      const Bytes own = placed(vector_of(leaves.emplace_back(noisy_floats(9999, index))), rank.gpu);
      rank.args = {static_cast<std::uint32_t>(count), {{{index, index + 1}, own}}, own};
      rank.input.size = own.size();
      rank.notes = std::async(std::launch::async, &AllReducer::all_reduce, &rank.all_reducer,
                              AllReducer::Call{attempt, 0, index, rank.args}, std::cref(rank.input),
                              std::stop_token());
    }
    for (std::size_t index = first; index < first + count; ++index) {
      ranks[index].notes.get();
      BOOST_CHECK(same_bits(device::on_host(ranks[index].args.result), pairwise_sum(leaves)));
      BOOST_CHECK(ranks[index].all_reducer.path().why_staged == "");
    }
    BOOST_CHECK(std::cmp_equal(connections.count(), connected));
  }
}

BOOST_AUTO_TEST_CASE(ranks_connect_before_their_first_sum_or_else_in_it, *with_double()) {
  for (const std::uint32_t early : {3U, 2U}) {
    Ring ring;
    ring.add(3);
    ring.enter(3);
    const Calls connections("setup");
    for (std::uint32_t i = 0; i < early; ++i)
      ring.ranks[i].all_reducer.connect_early(ring.ranks[i].gpu.value(), i);
    if (early == 3) await([&] { return connections.count() == 3; });
    ring.deal(5, 100'000);
    BOOST_CHECK(ring.sum());
    BOOST_CHECK(connections.count() == 3);
  }
}

BOOST_AUTO_TEST_CASE(launches_in_order_wait_for_no_transfer_and_not_for_ever, *with_double()) {
  for (const bool peer_hangs : {false, true}) {
    Ring ring;
    if (peer_hangs) ring.settings.timeout = 2s;
    ring.add(2);
    ring.enter(2);
    ring.deal(2, peer_hangs ? 2'000'000 : 200'000);
    Rank& own = ring.ranks[0];
    LaunchOrder first;
    own.input.order = &first;
    ring.start();
    ring.check();
    BOOST_CHECK(!first.await_consent(patience));
    const std::uint64_t sent = own.all_reducer.path().nccl_bytes;
    LaunchOrder order;
    own.input.order = &order;
    ring.start(false);
    BOOST_REQUIRE(order.await_consent(patience));
    const std::size_t filled = own.args.result.size() - 4;
    own.input.size = filled;
    own.all_reducer.wake();
    // The peer has no input yet, so nothing can have arrived.
    BOOST_CHECK(order.await_launches(filled, patience));
    BOOST_CHECK(own.all_reducer.path().nccl_bytes > sent);
    BOOST_CHECK(own.all_reducer.path().why_staged.value().empty() != peer_hangs);
    for (Rank& rank : ring.ranks) {
      rank.input.size = rank.args.result.size();
      rank.all_reducer.wake();
    }
    ring.check();
  }
}

BOOST_AUTO_TEST_CASE(a_quantized_sum_is_that_of_the_cpu) {
  add(2);
  for (const bool on_cpu : {true, false}) {
    for (std::size_t i = 0; i < 2; ++i) ranks[i].gpu = on_cpu ? std::nullopt : place(i);
    const Floats from_cpu = expected;
    enter(2);
    random.seed(1);
    deal_in_place(30'001, true);
    start();
    expected = from_cpu;
    if (!on_cpu) break;
    for (Rank& rank : ranks) rank.notes.get();
    expected.assign(ranks[0].args.result.floats().begin(), ranks[0].args.result.floats().end());
  }
  check();
}

BOOST_AUTO_TEST_CASE(ranks_on_different_kinds_of_device_are_told_so) {
  add(2);
  ranks[1].gpu.reset();
  enter(2);
  deal_in_place(10);
  start();
  BOOST_CHECK(all_fail_with(Fault::protocol));
}

BOOST_AUTO_TEST_CASE(an_abort_in_the_middle_loses_nothing) {
  add(3);
  enter(3);
  size = 2;  // The third has no shares, and never gets ready.
  deal(6, 200'000);
  size = 3;
  const Calls additions("launch");
  start(false);
  for (Rank& rank : ranks) {
    rank.input.size = rank.args.result.size() / (&rank == &ranks.back() ? 2 : 1);
    rank.all_reducer.wake();
  }
  await([&] {
    // On the double, reading the result here would be a data race.
    if (has_double()) return additions.count() > 0;
    return device::on_host(ranks[0].args.result.slice(0, 4)).floats()[0] == expected[0];
  });
  stop.request_stop();
  BOOST_CHECK(all_fail_with(Fault::aborted));
  enter(2);
  sum();
}

BOOST_AUTO_TEST_CASE(nothing_is_read_or_written_before_the_callers_stream_is_through,
                     *with_double()) {
  for (const bool is_allowed : {true, false}) {
    Ring ring;
    ring.settings.is_allowed = is_allowed;
    ring.add(2);
    ring.enter(2);
    ring.deal_in_place(50'000);
    const Bytes vector = ring.ranks[0].args.result;
    const Bytes values = placed(vector);
    device::copy(vector, vector_of(Floats(50'000)));
    const auto writer = device::gpu(0).make_stream();
    Gate gate(*writer);
    writer->copy(vector, values);
    ring.ranks[0].input.stream = writer->id();
    const Calls looks("query_stream");
    ring.start();
    await([&] { return looks.count() > 200; });
    BOOST_CHECK(same_bits(device::on_host(vector), Floats(50'000)));
    gate.open();
    ring.check();
  }
}

BOOST_AUTO_TEST_CASE(a_stop_ends_a_set_up_or_a_move_that_hangs, *with_double()) {
  add(3);
  for (const char* stage : {"setup", "moves"}) {
    enter(3);
    deal(5, 100'000);
    {
      const Failing stuck(stage, double_hangs, 2);
      const Calls reached(stage);
      const Calls aborts("ncclCommAbort");
      start();
      await([&] { return reached.count() >= 3; });
      stop.request_stop();
      BOOST_CHECK(all_fail_with(Fault::aborted));
      await([&] { return aborts.count() == 3; });  // They run on threads of their own.
    }
    enter(3);
    BOOST_CHECK(sum());
  }
}

BOOST_AUTO_TEST_CASE(nccl_is_aborted_also_while_its_thread_is_stuck_in_the_driver, *with_double()) {
  for (const bool is_stopped : {true, false}) {
    Ring ring;
    if (!is_stopped) ring.settings.timeout = 1s;
    ring.add(2);
    ring.enter(2);
    ring.deal(3, 100'000);
    const Calls aborts("ncclCommAbort");
    {
      const Calls additions("launch");
      const Failing stuck("launch", double_hangs, 0, 2);
      ring.start();
      await([&] { return additions.count() >= 2; });
      if (is_stopped) ring.stop.request_stop();
      await([&] { return aborts.count() == 2; });
    }
    if (is_stopped) {
      BOOST_CHECK(ring.all_fail_with(Fault::aborted));
    } else {
      ring.check();  // The sum has gone over the links, and holds nothing that the abort cut short.
      BOOST_CHECK(!ring.ranks[0].all_reducer.path().why_staged.value().empty());
    }
  }
}

BOOST_AUTO_TEST_CASE(a_set_up_or_an_idle_abort_that_blocks_is_left_behind, *with_double()) {
  add(2);
  enter(2);
  deal(3, 1000);
  {
    const Failing stuck("ncclCommInitRankConfig", double_hangs, 1, 1);
    const Calls reached("ncclCommInitRankConfig");
    start();
    await([&] { return reached.count() == 2; });
    stop.request_stop();
    BOOST_CHECK(all_fail_with(Fault::aborted));
    enter(2);
    BOOST_CHECK(sum());
  }
  const Failing waits_for_peers("ncclCommAbort", double_hangs, 0, 1);
  enter(2);
  BOOST_CHECK(sum());
}

BOOST_AUTO_TEST_CASE(where_nccl_fails_on_one_rank_all_turn_to_the_links_until_the_next_epoch,
                     *with_double()) {
  settings.timeout = 2s;
  add(3);
  const std::vector<std::tuple<const char*, int, int>> failures{
      {"ncclGetUniqueId", nccl_system_error, 0},
      {"ncclCommInitRankConfig", nccl_system_error, 1},
      {"setup", nccl_system_error, 2},
      {"moves", nccl_system_error, 7},
      {"moves", double_hangs, 7}};
  for (const auto& [function, status, passing] : failures) {
    BOOST_TEST_INFO_SCOPE(function << " " << status);
    enter(3);
    deal(5, 200'000);
    const Failing once(function, status, passing, 1);
    sum();
    BOOST_CHECK(!sum());
  }
  Ring unhurried;
  unhurried.add(2);
  unhurried.enter(2);
  unhurried.deal_in_place(500'000);
  {
    const Failing late("moves", nccl_system_error, 6, 1);
    unhurried.start();
    BOOST_CHECK(unhurried.all_fail_with(Fault::aborted));  // Part of the addends is overwritten.
  }
  unhurried.deal_in_place(500'000);
  BOOST_CHECK(!unhurried.sum());
  unhurried.enter(2);
  unhurried.deal_in_place(500'000);
  BOOST_CHECK(unhurried.sum());
}

BOOST_AUTO_TEST_CASE(a_broken_gpu_is_an_error_of_its_rank, *with_double()) {
  add(1);
  enter(1);
  deal(3, 1000);
  sum();
  const Failing broken("launch", 214);
  start();
  BOOST_CHECK(all_fail_with(Fault::gpu));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_gpu_collective
