#include <bit>
#include <boost/test/unit_test.hpp>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <set>

#include "collective/protocol/tree_reduce.hpp"
#include "device/arithmetic.hpp"
#include "support.hpp"
#include "tools/tree_sum.hpp"

namespace roost::test::of_collective {
namespace {

using namespace collective;

// More than a window of chunks, for two ranks or three.
constexpr std::size_t long_vector = 900'001;

PartialSums sums_for(std::uint32_t shares, std::size_t floats) {
  const std::size_t size = floats * sizeof(float);
  static const auto stream = device::cpu().make_stream();
  PartialSums sums(*stream, shares, [size] { return Bytes::allocate(size); });
  sums.begin_round(size);
  return sums;
}

void add_share(PartialSums& sums, std::uint32_t share, const Floats& values) {
  const auto [vector, adds] = sums.open(share);
  const Bytes gradient = vector_of(values);
  adds ? device::add(vector, vector, gradient, 0) : device::copy(vector, gradient);
  sums.filled(values.size() / 2 * sizeof(float));
  sums.filled(values.size() * sizeof(float));
}

// Each rank's sum goes where its one leaf is.
std::vector<ReduceArgs> in_place(const std::vector<Floats>& leaves, bool quantized) {
  std::vector<ReduceArgs> args;
  const auto ranks = static_cast<std::uint32_t>(leaves.size());
  for (std::uint32_t rank = 0; rank < ranks; ++rank) {
    const Bytes vector = vector_of(leaves[rank]);
    args.push_back({ranks, {{{rank, rank + 1}, vector}}, vector, quantized, false});
  }
  return args;
}

// Ranks that run all-reduces back to back, each as early as it can and with one stage for all.
// Pieces arrive in a random order and by reference, so a body that is changed too soon shows.
class Ranks {
 public:
  // `calls` is by all-reduce, and then by rank.
  // Without `hosts` the ranks are placed at random.
  Ranks(std::vector<std::vector<ReduceArgs>> calls, std::uint32_t seed,
        std::vector<std::string> hosts = {})
      : calls_(std::move(calls)), random_(seed), ranks_(calls_.front().size()) {
    const std::size_t count = 1 + (random_() % 4);
    while (hosts.size() < ranks_.size()) hosts.emplace_back(random_() % count, 'h');
    topology_ = Topology(hosts);
  }

  std::size_t bytes_between_groups() const { return bytes_between_groups_; }
  std::size_t links() const { return links_.size(); }

  void run() {
    while (
        std::ranges::any_of(ranks_, [&](const Rank& rank) { return rank.call < calls_.size(); })) {
      // Rank 0 lags, so that the others get as far ahead as they may.
      const auto index = static_cast<std::uint32_t>(random_() % ranks_.size());
      if (index == 0 && random_() % 16 != 0) continue;
      if (++idle_turns_ > 10'000 * ranks_.size())
        throw std::runtime_error("the all-reduce is stuck");
      if (ranks_[index].call < calls_.size()) take_turn(index);
    }
  }

 private:
  struct InFlight {
    std::uint32_t from = 0;
    Piece piece;
    Bytes body;
  };
  struct Rank {
    Bytes stage = device::cpu().allocate(TreeReduce::stage_size());
    std::size_t call = 0;
    std::optional<TreeReduce> reduce;
    std::vector<std::pair<Bytes, Bytes>> unreleased;  // Nodes, and what they will hold.
    std::size_t released = 0;
    std::map<std::size_t, std::vector<InFlight>> inboxes;  // By call.
  };

  void take_turn(std::uint32_t index) {
    Rank& rank = ranks_[index];
    const ReduceArgs& args = calls_[rank.call][index];
    TreeReduce& reduce = rank.reduce ? *rank.reduce : begin(index);
    if (auto& inbox = rank.inboxes[rank.call]; !inbox.empty()) {
      std::swap(inbox[random_() % inbox.size()], inbox.back());
      const InFlight next = std::move(inbox.back());
      inbox.pop_back();
      reduce.receive(next.from, next.piece, next.body);
      idle_turns_ = 0;
    }
    const std::size_t size =
        std::min(args.result.size() - rank.released, sizeof(float) * (random_() % 100'000));
    for (const auto& [node, values] : rank.unreleased) {
      device::copy(node.slice(rank.released, size), values.slice(rank.released, size));
    }
    reduce.release(rank.released += size);
    if (!reduce.done()) return;
    BOOST_REQUIRE(reduce.notes().size() == (args.with_notes ? ranks_.size() : 0));
    for (std::size_t from = 0; const Bytes& note : reduce.notes()) {
      BOOST_REQUIRE(note.chars() == std::to_string(from++));
    }
    for (std::uint32_t peer = 0; peer < ranks_.size(); ++peer) BOOST_REQUIRE(!reduce.awaits(peer));
    rank.reduce.reset();
    ++rank.call;
  }

  TreeReduce& begin(std::uint32_t index) {
    Rank& rank = ranks_[index];
    const ReduceArgs& args = calls_[rank.call][index];
    rank.released = 0;
    rank.unreleased.clear();
    for (const auto& [range, node] : args.nodes) {
      rank.unreleased.emplace_back(node, Bytes::copy_of(node.chars()));
      device::zero(node);
    }
    const auto send = [this, index](std::uint32_t to, const Piece& piece, Bytes body) {
      if (!topology_.are_mates(index, to)) bytes_between_groups_ += body.size();
      links_.emplace(index, to);
      ranks_[to].inboxes[ranks_[index].call].push_back({index, piece, std::move(body)});
    };
    TreeReduce& reduce =
        rank.reduce.emplace(index, topology_, args, rank.stage, random_() % 2 == 0, send);
    reduce.widen_for(std::chrono::milliseconds(random_() % 3));
    if (args.with_notes) reduce.add_note(Bytes::copy_of(std::to_string(index)));
    return reduce;
  }

  std::vector<std::vector<ReduceArgs>> calls_;
  std::mt19937 random_;
  Topology topology_;
  std::vector<Rank> ranks_;
  std::size_t bytes_between_groups_ = 0;
  std::set<std::pair<std::uint32_t, std::uint32_t>> links_;
  std::size_t idle_turns_ = 0;
};

std::vector<ReduceArgs> args_of(const std::vector<PartialSums>& sums, std::uint32_t shares,
                                std::size_t floats) {
  std::vector<ReduceArgs> args;
  args.reserve(sums.size());
  for (const PartialSums& own : sums) {
    args.push_back({shares, own.nodes(), Bytes::allocate(floats * sizeof(float)), false, true});
  }
  return args;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(collective_test)

BOOST_AUTO_TEST_CASE(the_bits_depend_on_which_shares_are_there_and_not_on_who_has_them) {
  for (std::uint32_t seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    const auto shares = static_cast<std::uint32_t>(seed == 0 ? 5 : 1 + (random() % 20));
    const std::size_t floats = seed == 0 ? long_vector : 1 + (random() % 20'000);
    std::vector<PartialSums> sums(seed == 0 ? 2 : 1 + (random() % (seed % 5 == 0 ? 40 : 6)),
                                  sums_for(shares, floats));
    std::vector<Floats> leaves(shares);
    std::vector<std::uint32_t> order(shares);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    if (seed % 2 == 1) order.resize(random() % shares);
    for (const std::uint32_t share : order) {
      leaves[share] = noisy_floats(floats, random());
      add_share(sums[random() % sums.size()], share, leaves[share]);
    }
    const Floats expected = order.empty() ? Floats(floats) : pairwise_sum(leaves);
    // Twice, because an attempt must leave the partial sums as they were.
    const std::vector calls{args_of(sums, shares, floats), args_of(sums, shares, floats)};
    Ranks(calls, seed).run();
    for (const auto& call : calls) {
      for (const ReduceArgs& args : call)
        BOOST_REQUIRE_MESSAGE(same_bits(args.result, expected), "seed " << seed);
    }
  }
}

BOOST_AUTO_TEST_CASE(sums_in_place_of_any_size_can_follow_each_other_on_one_stage) {
  std::vector<std::vector<ReduceArgs>> calls;
  std::vector<Floats> expected;
  for (const std::size_t floats :
       {long_vector, 100UL, 70'000UL, 0UL, 70'000UL, 9UL, 9UL, 20'000UL}) {
    const std::size_t seed = 3 * calls.size();
    const std::vector leaves{noisy_floats(floats, seed), noisy_floats(floats, seed + 1),
                             noisy_floats(floats, seed + 2)};
    calls.push_back(in_place(leaves, false));
    expected.push_back(pairwise_sum(leaves));
  }
  Ranks(calls, 1, {"a", "b", "a"}).run();
  for (std::size_t call = 0; call < calls.size(); ++call) {
    for (const ReduceArgs& args : calls[call]) BOOST_CHECK(same_bits(args.result, expected[call]));
  }
}

BOOST_AUTO_TEST_CASE(a_host_sends_one_sum_for_all_its_ranks_and_a_rank_has_few_links) {
  constexpr std::size_t floats = 300'000;
  constexpr std::size_t hosts = 4;
  constexpr std::size_t ranks_on_each = 8;
  std::vector<Floats> leaves;
  std::vector<std::string> names;
  for (std::size_t rank = 0; rank < hosts * ranks_on_each; ++rank) {
    leaves.push_back(noisy_floats(floats, rank));
    names.push_back(std::to_string(rank / ranks_on_each));
  }
  const auto args = in_place(leaves, false);
  Ranks ranks({args}, 1, names);
  ranks.run();
  for (const ReduceArgs& each : args) BOOST_REQUIRE(same_bits(each.result, pairwise_sum(leaves)));
  BOOST_CHECK(ranks.bytes_between_groups() == 2 * (hosts - 1) * floats * sizeof(float));
  BOOST_CHECK(ranks.links() == leaves.size() * (hosts - 1 + ranks_on_each - 1));
}

BOOST_AUTO_TEST_CASE(a_long_path_widens_the_window) {
  const Topology two_hosts({"a", "b"});
  const Bytes stage = device::cpu().allocate(TreeReduce::stage_size());
  const Bytes vector = device::cpu().allocate(std::size_t{128} << 20);
  std::size_t sent = 0;
  TreeReduce reduce(0, two_hosts, {2, {{{0, 1}, vector}}, vector}, stage, false,
                    [&](std::uint32_t, const Piece&, const Bytes& body) { sent += body.size(); });
  reduce.release(vector.size());
  BOOST_CHECK(sent == std::size_t{1} << 20);
  reduce.widen_for(std::chrono::milliseconds(10));
  reduce.release(vector.size());
  BOOST_CHECK(sent > std::size_t{16} << 20 && sent < std::size_t{32} << 20);
}

BOOST_AUTO_TEST_CASE(doubles_at_the_end_are_added_as_such_wherever_a_chunk_begins) {
  for (const auto& [size, doubles] :
       {std::pair{3UL, 1UL}, {15'001UL, 15'001UL}, {15'001UL, 7'777UL}}) {
    const std::size_t floats = 2 * (size - doubles);
    const auto vector = [&](double value) {
      Floats whole(2 * size, static_cast<float>(value));
      const std::vector end(doubles, value);
      std::memcpy(whole.data() + floats, end.data(), doubles * sizeof(double));
      return whole;
    };
    auto args = in_place({vector(1), vector(0x1p-40), vector(2)}, false);
    for (ReduceArgs& each : args) each.doubles = doubles;
    Ranks({args}, 1).run();
    for (const ReduceArgs& each : args) BOOST_CHECK(same_bits(each.result, vector(3 + 0x1p-40)));
  }
}

BOOST_AUTO_TEST_CASE(a_quantized_sum_is_close_and_the_same_everywhere_and_keeps_nan_to_its_block) {
  constexpr std::size_t floats = 30'001;
  constexpr std::size_t broken = 5'000;
  std::vector leaves{noisy_floats(floats, 1), noisy_floats(floats, 2), noisy_floats(floats, 3)};
  leaves[1][broken] = INFINITY;
  const auto args = in_place(leaves, true);
  Ranks({args}, 1).run();
  for (const ReduceArgs& each : args) BOOST_CHECK(each.result.chars() == args[0].result.chars());
  // The error is half a quantization level for each addend, none above 1e6, and for their total.
  constexpr float bound = (3e6F + 3.1e6F) / 127 / 2;
  const Floats exact = pairwise_sum(leaves);
  for (std::size_t i = 0; i < floats; ++i) {
    const float actual = args[0].result.floats()[i];
    const bool in_block = i / device::quantized_block == broken / device::quantized_block;
    BOOST_REQUIRE(in_block ? std::isnan(actual) : std::abs(actual - exact[i]) <= bound);
  }
}

BOOST_AUTO_TEST_CASE(the_test_data_shows_the_order_of_a_sum) {
  const Floats a = noisy_floats(100, 1);
  const Floats b = noisy_floats(100, 2);
  const Floats c = noisy_floats(100, 3);
  BOOST_CHECK(pairwise_sum({a, b, c}) != pairwise_sum({c, b, a}));
}

BOOST_AUTO_TEST_CASE(a_contiguous_range_takes_few_vectors) {
  constexpr std::uint32_t shares = 64;
  for (std::uint32_t begin = 0; begin < shares; ++begin) {
    PartialSums sums = sums_for(shares, 1);
    for (std::uint32_t share = begin; share < shares; ++share) {
      add_share(sums, share, {1});
      BOOST_REQUIRE(sums.nodes().size() <= std::size_t{2} * std::countr_zero(shares));
    }
  }
}

BOOST_AUTO_TEST_CASE(a_share_that_is_there_twice_is_noticed) {
  std::vector<PartialSums> sums(2, sums_for(3, 1));
  add_share(sums[0], 0, {1});
  add_share(sums[0], 1, {1});
  add_share(sums[1], 1, {1});
  BOOST_CHECK(fails_with(Fault::protocol, [&] { Ranks({args_of(sums, 3, 1)}, 1).run(); }));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_collective
