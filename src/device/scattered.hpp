#pragma once

#include <cstddef>
#include <mutex>
#include <span>
#include <vector>

#include "base/bytes.hpp"

namespace roost::device {

// A vector whose pieces lie all over the host's memory, as a model's gradients do. It is zero
// wherever it has no piece. It does not own their memory, and is thread-safe.
class Scattered {
 public:
  struct Piece {
    std::size_t offset = 0;  // Its place in the vector.
    std::span<std::byte> memory;
  };

  // Each piece must lie behind all earlier ones.
  void append(std::span<const Piece> pieces);

  // Returns that range where it lies, or empty memory if no single piece has all of it.
  Bytes find(std::size_t offset, std::size_t size) const;
  // These read as much as `target` holds, from `offset` on. For `doubles`, see add().
  void copy_to(const Bytes& target, std::size_t offset) const;
  void add_to(const Bytes& target, std::size_t offset, std::size_t doubles) const;

 private:
  // Calls `visit(start, size, memory)` for each piece and gap of the range. A gap has no memory.
  template <typename Visit>
  void for_each_part(std::size_t offset, std::size_t size, Visit visit) const;

  mutable std::mutex mutex_;
  std::vector<Piece> pieces_;
};

}  // namespace roost::device
