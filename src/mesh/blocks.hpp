#pragma once

// Which part of a tensor each rank holds, and who must read what from whom to get another layout.

#include <cstdint>
#include <optional>
#include <vector>

namespace roost::mesh {

using Sizes = std::vector<std::int64_t>;

// A box of a tensor's elements. Its holder keeps them in row-major order.
struct Block {
  Sizes start;
  Sizes size;

  std::int64_t elements() const;
  // Null if they have no element in common.
  std::optional<Block> overlap(const Block& other) const;
  auto operator<=>(const Block&) const = default;
};

// Splits a dimension of the tensor over one of the mesh, as torch.chunk does: the last ranks may
// get less, or nothing. A later cut of the same dimension splits each piece again.
struct Cut {
  std::size_t mesh_dimension = 0;
  std::size_t tensor_dimension = 0;
};

// Ranks count in row-major order.
Block block_of(const Sizes& shape, const Sizes& mesh, const std::vector<Cut>& cuts,
               std::int64_t rank);
std::vector<Block> blocks_of(const Sizes& shape, const Sizes& mesh, const std::vector<Cut>& cuts);

struct Move {
  std::uint32_t peer = 0;
  Block part;
};

// Any two sources hold the same block, or have nothing in common.
class Sources {
 public:
  explicit Sources(const std::vector<Block>& blocks);

  // Of those that hold the same, a reader takes `own`, which is in its process. Otherwise readers
  // take turns, by their numbers.
  std::vector<Move> reads(const Block& wanted, std::uint64_t reader,
                          std::optional<std::uint32_t> own) const;
  // The same moves, as one source sees them. `own` is by reader.
  std::vector<Move> readers_of(std::uint32_t source, const std::vector<Block>& wanted,
                               const std::vector<std::optional<std::uint32_t>>& own) const;

 private:
  struct Copies {
    Block block;
    std::vector<std::uint32_t> holders;  // In order.

    std::uint32_t holder_for(std::uint64_t reader, std::optional<std::uint32_t> own) const;
  };

  std::vector<Copies> copies_;
};

// How many elements of `part` follow each other in the memory of `whole`.
std::int64_t run_length(const Block& part, const Block& whole);
// Where each run of that length starts in the memory of `whole`. It must divide run_length().
Sizes run_starts(const Block& part, const Block& whole, std::int64_t length);

}  // namespace roost::mesh
