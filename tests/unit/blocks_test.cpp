#include "mesh/blocks.hpp"

#include <boost/test/unit_test.hpp>
#include <map>
#include <random>

namespace roost::mesh {
namespace {

class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}
  std::size_t below(std::size_t limit) { return engine_() % limit; }

  Sizes sizes(std::size_t least, std::size_t most) {
    Sizes made(below(4));
    for (auto& size : made) size = static_cast<std::int64_t>(least + below(most - least + 1));
    return made;
  }

  std::vector<Block> layout(const Sizes& shape) {
    const Sizes mesh = sizes(1, 3);
    std::vector<Cut> cuts;
    for (std::size_t across = 0; across < mesh.size() && !shape.empty(); ++across) {
      if (below(3) > 0) cuts.push_back({across, below(shape.size())});
    }
    std::ranges::shuffle(cuts, engine_);
    return blocks_of(shape, mesh, cuts);
  }

 private:
  std::mt19937 engine_;
};

// What a block holds of a tensor whose elements count up from 0.
Sizes contents(const Block& block, const Sizes& shape) {
  Sizes values{0};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    Sizes longer;
    for (const std::int64_t value : values) {
      for (std::int64_t at = 0; at < block.size[axis]; ++at) {
        longer.push_back((value * shape[axis]) + block.start[axis] + at);
      }
    }
    values = longer;
  }
  return values;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(blocks_test)

BOOST_AUTO_TEST_CASE(the_last_ranks_get_less_or_nothing) {
  const std::vector<Block> expected{{{0}, {2}}, {{2}, {2}}, {{4}, {1}}, {{5}, {0}}};
  BOOST_CHECK(blocks_of({5}, {4}, {{0, 0}}) == expected);
}

BOOST_AUTO_TEST_CASE(a_reader_prefers_its_own_copy_and_the_others_take_turns) {
  const std::vector<Block> copies = blocks_of({4}, {3}, {});
  const Sources sources(copies);
  BOOST_TEST(sources.reads(copies[0], 0, 2).at(0).peer == 2);
  BOOST_TEST(sources.reads(copies[0], 4, std::nullopt).at(0).peer == 1);
}

BOOST_AUTO_TEST_CASE(random_layouts_are_reached_with_each_element_moved_once) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    Dice dice(seed);
    const Sizes shape = dice.sizes(seed % 10 == 0 ? 0 : 1, 7);
    const std::vector<Block> held = dice.layout(shape);
    const std::vector<Block> wanted = dice.layout(shape);
    const Sources sources(held);

    std::vector<std::optional<std::uint32_t>> own(wanted.size());
    std::map<std::pair<std::uint32_t, std::uint32_t>, Block> read;
    for (std::uint32_t reader = 0; reader < wanted.size(); ++reader) {
      if (dice.below(2) == 0) own[reader] = dice.below(held.size());
      Sizes memory(static_cast<std::size_t>(wanted[reader].elements()));
      for (const auto& [source, part] : sources.reads(wanted[reader], reader, own[reader])) {
        read[{source, reader}] = part;
        const auto length =
            std::min(run_length(part, held[source]), run_length(part, wanted[reader]));
        const Sizes theirs = contents(held[source], shape);
        const Sizes from = run_starts(part, held[source], length);
        const Sizes to = run_starts(part, wanted[reader], length);
        for (std::size_t run = 0; run < from.size(); ++run) {
          const auto first = theirs.begin() + from[run];
          const auto into = memory.begin() + to[run];
          std::transform(first, first + length, into, into, std::plus());
        }
      }
      BOOST_TEST_REQUIRE(memory == contents(wanted[reader], shape), "seed " << seed);
    }

    decltype(read) offered;
    for (std::uint32_t source = 0; source < held.size(); ++source) {
      for (const auto& [reader, part] : sources.readers_of(source, wanted, own)) {
        offered[{source, reader}] = part;
      }
    }
    BOOST_CHECK(offered == read);
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::mesh
