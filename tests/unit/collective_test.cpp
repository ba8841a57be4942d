#include <bit>
#include <boost/test/unit_test.hpp>
#include <numeric>

#include "collective/tree_reduce.hpp"
#include "support.hpp"
#include "tree_sum.hpp"

namespace roost::test {
namespace {

using namespace collective;

void add_share(PartialSums& sums, std::uint32_t share, const Floats& values) {
  const Bytes vector = sums.fresh_vector();
  std::ranges::copy(values, vector.floats().begin());
  sums.add(share, vector);
}

struct InFlight {
  std::uint32_t from = 0;
  std::uint32_t to = 0;
  Piece piece;
  Bytes body;
};

// Delivers the pieces in a random order. Returns each rank's result.
std::vector<Bytes> all_reduce(const std::vector<PartialSums>& sums, std::mt19937& random) {
  const auto ranks = static_cast<std::uint32_t>(sums.size());
  std::vector<InFlight> network;
  std::vector<Bytes> results;
  std::deque<TreeReduce> reduces;
  for (std::uint32_t rank = 0; rank < ranks; ++rank) {
    results.push_back(Bytes::allocate(sums[rank].floats() * sizeof(float)));
    reduces.emplace_back(rank, ranks, sums[rank], Bytes::copy_of(std::to_string(rank)),
                         results.back(),
                         [&network, rank](std::uint32_t to, const Piece& piece, Bytes body) {
                           network.push_back({rank, to, piece, std::move(body)});
                         });
  }
  while (!network.empty()) {
    std::swap(network[random() % network.size()], network.back());
    const InFlight next = std::move(network.back());
    network.pop_back();
    reduces[next.to].receive(next.from, next.piece, next.body);
  }
  for (const TreeReduce& reduce : reduces) {
    BOOST_REQUIRE(reduce.done());
    BOOST_CHECK(reduce.notes().at(ranks - 1).chars() == std::to_string(ranks - 1));
  }
  return results;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(collective_test)

BOOST_AUTO_TEST_CASE(the_bits_do_not_depend_on_who_computed_what) {
  for (std::uint32_t seed = 0; seed < 150; ++seed) {
    std::mt19937 random(seed);
    const auto shares = static_cast<std::uint32_t>(1 + (random() % 20));
    // The long ones need more than a window of chunks.
    const std::size_t floats = seed % 50 == 0 ? 1'300'001 : 1 + (random() % 20'000);
    const std::size_t ranks = seed % 50 == 0 ? 2 : 1 + (random() % 6);
    std::vector<PartialSums> sums(ranks, PartialSums(device::cpu(), shares, floats));
    std::vector<Floats> leaves(shares);
    std::vector<std::uint32_t> order(shares);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    for (const std::uint32_t share : order) {
      leaves[share] = noisy_floats(floats, random());
      add_share(sums[random() % ranks], share, leaves[share]);
    }
    const Floats expected = pairwise_sum(leaves);
    // Twice, because an attempt must leave the partial sums as they were.
    for (int attempt = 0; attempt < 2; ++attempt) {
      for (const Bytes& result : all_reduce(sums, random)) {
        BOOST_REQUIRE_MESSAGE(same_bits(result, expected), "seed " << seed);
      }
    }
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
    PartialSums sums(device::cpu(), shares, 1);
    for (std::uint32_t share = begin; share < shares; ++share) {
      add_share(sums, share, {1});
      BOOST_REQUIRE(sums.nodes().size() <= std::size_t{2} * std::countr_zero(shares));
    }
  }
}

BOOST_AUTO_TEST_CASE(a_share_that_is_there_twice_is_noticed) {
  std::mt19937 random(1);  // NOLINT(cert-msc*, bugprone-random-generator-seed): repeatable.
  std::vector<PartialSums> sums(2, PartialSums(device::cpu(), 3, 1));
  add_share(sums[0], 0, {1});
  add_share(sums[0], 1, {1});
  add_share(sums[1], 1, {1});
  BOOST_CHECK(fails_with(Fault::protocol, [&] { all_reduce(sums, random); }));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test
