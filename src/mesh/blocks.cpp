#include "mesh/blocks.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "base/error.hpp"

namespace roost::mesh {
namespace {

std::int64_t product_of(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies());
}

Sizes position_in(const Sizes& sizes, std::int64_t index) {
  Sizes position(sizes.size());
  for (std::size_t axis = sizes.size(); axis-- > 0; index /= sizes[axis]) {
    position[axis] = index % sizes[axis];
  }
  return position;
}

}  // namespace

std::int64_t Block::elements() const { return product_of(size); }

std::optional<Block> Block::overlap(const Block& other) const {
  ROOST_ASSERT(size.size() == other.size.size());
  Block common = *this;
  for (std::size_t axis = 0; axis < size.size(); ++axis) {
    const std::int64_t end =
        std::min(start[axis] + size[axis], other.start[axis] + other.size[axis]);
    common.start[axis] = std::max(start[axis], other.start[axis]);
    common.size[axis] = end - common.start[axis];
    if (common.size[axis] <= 0) return std::nullopt;
  }
  return common;
}

Block block_of(const Sizes& shape, const Sizes& mesh, const std::vector<Cut>& cuts,
               std::int64_t rank) {
  const Sizes position = position_in(mesh, rank);
  Block block{Sizes(shape.size()), shape};
  for (const auto [across, axis] : cuts) {
    const std::int64_t whole = block.size.at(axis);
    const std::int64_t piece = (whole + mesh.at(across) - 1) / mesh[across];
    const std::int64_t before = std::min(whole, piece * position[across]);
    block.start[axis] += before;
    block.size[axis] = std::min(piece, whole - before);
  }
  return block;
}

std::vector<Block> blocks_of(const Sizes& shape, const Sizes& mesh, const std::vector<Cut>& cuts) {
  std::vector<Block> blocks;
  blocks.reserve(static_cast<std::size_t>(product_of(mesh)));
  for (std::int64_t rank = 0; rank < product_of(mesh); ++rank) {
    blocks.push_back(block_of(shape, mesh, cuts, rank));
  }
  return blocks;
}

Sources::Sources(const std::vector<Block>& blocks) {
  std::map<Block, std::size_t> places;
  for (std::uint32_t source = 0; source < blocks.size(); ++source) {
    const auto [place, is_new] = places.try_emplace(blocks[source], copies_.size());
    if (is_new) copies_.push_back({blocks[source]});
    copies_[place->second].holders.push_back(source);
  }
}

std::vector<Move> Sources::reads(const Block& wanted, std::uint64_t reader,
                                 std::optional<std::uint32_t> own) const {
  std::vector<Move> moves;
  for (const Copies& each : copies_) {
    if (auto part = each.block.overlap(wanted)) {
      moves.push_back({each.holder_for(reader, own), std::move(*part)});
    }
  }
  return moves;
}

std::vector<Move> Sources::readers_of(std::uint32_t source, const std::vector<Block>& wanted,
                                      const std::vector<std::optional<std::uint32_t>>& own) const {
  const auto held = std::ranges::find_if(copies_, [&](const Copies& each) {
    return std::ranges::binary_search(each.holders, source);
  });
  ROOST_ASSERT(held != copies_.end() && own.size() == wanted.size());
  std::vector<Move> moves;
  for (std::uint32_t reader = 0; reader < wanted.size(); ++reader) {
    if (held->holder_for(reader, own[reader]) != source) continue;
    if (auto part = held->block.overlap(wanted[reader]))
      moves.push_back({reader, std::move(*part)});
  }
  return moves;
}

std::uint32_t Sources::Copies::holder_for(std::uint64_t reader,
                                          std::optional<std::uint32_t> own) const {
  return own && std::ranges::binary_search(holders, *own) ? *own : holders[reader % holders.size()];
}

std::int64_t run_length(const Block& part, const Block& whole) {
  std::int64_t length = 1;
  for (std::size_t axis = part.size.size(); axis-- > 0;) {
    length *= part.size[axis];
    if (part.size[axis] != whole.size.at(axis)) break;
  }
  return length;
}

Sizes run_starts(const Block& part, const Block& whole, std::int64_t length) {
  ROOST_ASSERT(whole.overlap(part) == part && run_length(part, whole) % length == 0);
  Sizes starts;
  for (std::int64_t first = 0; first < part.elements(); first += length) {
    const Sizes position = position_in(part.size, first);
    std::int64_t offset = 0;
    for (std::size_t axis = 0; axis < position.size(); ++axis) {
      offset = (offset * whole.size[axis]) + part.start[axis] - whole.start[axis] + position[axis];
    }
    starts.push_back(offset);
  }
  return starts;
}

}  // namespace roost::mesh
