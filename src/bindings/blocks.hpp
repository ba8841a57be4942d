#pragma once

#include <utility>

#include "mesh/blocks.hpp"

namespace roost::bindings {

// Its start and its size. Python pickles and hashes blocks, so they are plain values there.
using BlockPair = std::pair<mesh::Sizes, mesh::Sizes>;

inline mesh::Block block_from(const BlockPair& pair) { return {pair.first, pair.second}; }
inline BlockPair pair_from(const mesh::Block& block) { return {block.start, block.size}; }

}  // namespace roost::bindings
