// Seeded random cases: regions against a naive twin, and the codec against itself. The
// bounded map is tested here too.

#include <algorithm>
#include <boost/test/unit_test.hpp>
#include <numeric>
#include <random>

#include "actor/packets.hpp"
#include "base/recent_map.hpp"
#include "net/codec.hpp"
#include "roost/region.hpp"
#include "support.hpp"

namespace roost::test::of_property {
namespace {

using mesh::Region;
using Numbers = std::vector<std::uint32_t>;

constexpr std::uint32_t seeds = 3000;

class Dice {
 public:
  explicit Dice(std::uint32_t seed) : generator_(seed) {}
  std::uint32_t below(std::size_t limit) {
    return static_cast<std::uint32_t>(generator_() % limit);
  }

  // NOLINTBEGIN(misc-no-recursion): the types are not recursive.
  template <codec::Scalar T>
  void fill(T& value) {
    if constexpr (std::is_enum_v<T>) {
      value = static_cast<T>(below(static_cast<std::size_t>(last_value(T{})) + 1));
    } else {
      value = static_cast<T>(generator_() >> below(64));
    }
  }
  template <codec::Composite T>
  void fill(T& value) {
    std::apply([this](auto&... fields) { (this->fill(fields), ...); }, codec::Fields<T>::of(value));
  }
  void fill(std::string& value) { value.assign(below(20), static_cast<char>(below(256))); }
  template <typename T>
  void fill(std::vector<T>& values) {
    values.resize(below(4));
    for (T& value : values) fill(value);
  }
  template <typename T>
  void fill(std::optional<T>& value) {
    if (below(2) == 1) fill(value.emplace());
  }
  template <typename... Ts>
  void fill(std::variant<Ts...>& value) {
    std::uint32_t left = below(sizeof...(Ts));
    ((left-- == 0 ? fill(value.template emplace<Ts>()) : void()), ...);
  }
  // NOLINTEND(misc-no-recursion)

 private:
  std::mt19937_64 generator_;
};

// Lists every rank, in row-major order.
struct Twin {
  Numbers sizes;
  Numbers ranks;

  template <typename Keep>
  void filter(std::size_t axis, Keep keep) {
    const auto after = sizes.begin() + static_cast<std::ptrdiff_t>(axis) + 1;
    const std::uint32_t inner = std::accumulate(after, sizes.end(), 1U, std::multiplies());
    Numbers kept;
    for (std::uint32_t index = 0; index < ranks.size(); ++index) {
      if (keep(index / inner % sizes[axis])) kept.push_back(ranks[index]);
    }
    sizes[axis] = static_cast<std::uint32_t>(kept.size() * sizes[axis] / ranks.size());
    ranks = kept;
  }

  bool is_evenly_spaced() const {
    return ranks.size() < 2 || std::ranges::adjacent_find(
                                   ranks,
                                   [this](auto left, auto right) {
                                     return right - left != ranks[1] - ranks[0];
                                   }) == ranks.end();
  }
};

void reshape_at_random(Dice& dice, const std::string& fresh, Region& region, Twin& twin) {
  const std::size_t axis = dice.below(twin.sizes.size());
  const auto place = twin.sizes.begin() + static_cast<std::ptrdiff_t>(axis);
  const std::string label = region.dimensions()[axis].label;
  const std::uint32_t start = dice.below(*place);
  const std::uint32_t stop = start + 1 + dice.below(*place - start);
  const std::uint32_t step = 1 + dice.below(3);
  const std::uint32_t action = dice.below(4);
  if (action == 0) {
    region = region.select(label, start);
    twin.filter(axis, [&](std::uint32_t at) { return at == start; });
    twin.sizes.erase(place);
  } else if (action == 1) {
    region = region.narrow(label, start, stop, step);
    twin.filter(axis, [&](std::uint32_t at) {
      return at >= start && at < stop && (at - start) % step == 0;
    });
  } else if (action == 2 && *place % step == 0) {
    region = region.split(label, {label, fresh}, {*place / step, step});
    *place /= step;
    twin.sizes.insert(place + 1, step);
  } else if (twin.is_evenly_spaced()) {
    region = region.flatten(fresh);
    twin.sizes = {static_cast<std::uint32_t>(twin.ranks.size())};
  } else {
    BOOST_REQUIRE(fails_with(Fault::invalid_argument, [&] { region.flatten(fresh); }));
  }
}

struct Tree {  // NOLINT(misc-no-recursion)
  std::vector<Tree> children;
  auto fields() { return std::tie(children); }
};

}  // namespace

BOOST_AUTO_TEST_SUITE(property_test)

BOOST_AUTO_TEST_CASE(any_reshaping_selects_the_ranks_that_listing_them_would) {
  for (std::uint32_t seed = 0; seed < seeds; ++seed) {
    BOOST_TEST_INFO_SCOPE("seed " << seed);
    Dice dice(seed);
    Twin twin{{1 + dice.below(6), 1 + dice.below(6), 1 + dice.below(12)}, {}};
    Region region = Region::whole({"a", "b", "c"}, {twin.sizes.begin(), twin.sizes.end()});
    twin.ranks.resize(region.size());
    std::iota(twin.ranks.begin(), twin.ranks.end(), 0);
    for (int round = 0; round < 6 && !twin.sizes.empty(); ++round) {
      reshape_at_random(dice, std::to_string(round), region, twin);
      BOOST_REQUIRE(region.ranks() == twin.ranks);
      BOOST_REQUIRE(
          std::ranges::equal(region.dimensions(), twin.sizes, {}, &Region::Dimension::size));
      BOOST_REQUIRE(region.extent().ranks().back() == twin.ranks.size() - 1);
      BOOST_REQUIRE(net::decode<Region>(net::encode(region)) == region);
    }
  }
}

BOOST_AUTO_TEST_CASE(any_packet_survives_and_any_damage_is_refused_or_read_as_what_it_says) {
  for (std::uint32_t seed = 0; seed < seeds; ++seed) {
    BOOST_TEST_INFO_SCOPE("seed " << seed);
    Dice dice(seed);
    actor::Packet packet;
    dice.fill(packet);
    net::Frame frame = actor::frame_of(packet);
    const auto reads_back = [&] {
      return actor::frame_of(actor::packet_of(frame)).head == frame.head;
    };
    BOOST_REQUIRE(reads_back());
    const net::Frame cut{frame.head.substr(0, dice.below(frame.head.size()))};
    BOOST_REQUIRE(fails_with(Fault::protocol, [&] { actor::packet_of(cut); }));
    frame.head[dice.below(frame.head.size())] = static_cast<char>(dice.below(256));
    BOOST_REQUIRE(fails_with(Fault::protocol, reads_back) || reads_back());
  }
}

BOOST_AUTO_TEST_CASE(nesting_has_a_limit_in_both_directions) {
  Tree tree;
  for (int depth = 1; depth < codec::max_nesting; ++depth) tree = Tree{{std::move(tree)}};
  const std::string bytes = net::encode(tree);
  BOOST_CHECK(net::encode(net::decode<Tree>(bytes)) == bytes);
  BOOST_CHECK(fails_with(Fault::limit, [&] { net::encode(Tree{{tree}}); }));
  BOOST_CHECK(fails_with(Fault::limit, [&] { net::decode<Tree>(net::encode(1U) + bytes); }));
}

BOOST_AUTO_TEST_CASE(a_recent_map_counts_a_key_that_was_erased_and_inserted_again_as_new) {
  RecentMap<int, int> map(2);
  map.insert(1, 0);
  map.insert(2, 0);
  map.erase(1);
  map.insert(1, 0);
  map.insert(3, 0);
  BOOST_CHECK(map.find(1) != nullptr && map.find(2) == nullptr && map.find(3) != nullptr);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_property
