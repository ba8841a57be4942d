#include "device/scattered.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "device/arithmetic.hpp"

namespace roost::device {
namespace {

std::size_t end_of(const Scattered::Piece& piece) { return piece.offset + piece.memory.size(); }

}  // namespace

void Scattered::append(std::span<const Piece> pieces) {
  const std::scoped_lock lock(mutex_);
  for (const Piece& piece : pieces) {
    ROOST_ASSERT(pieces_.empty() || end_of(pieces_.back()) <= piece.offset);
    if (!piece.memory.empty()) pieces_.push_back(piece);
  }
}

template <typename Visit>
void Scattered::for_each_part(std::size_t offset, std::size_t size, Visit visit) const {
  const std::scoped_lock lock(mutex_);
  const std::size_t end = offset + size;
  auto piece = std::ranges::upper_bound(pieces_, offset, {}, end_of);
  for (std::size_t at = offset; at < end;) {
    const bool is_gap = piece == pieces_.end() || at < piece->offset;
    std::size_t next = end;
    if (piece != pieces_.end()) next = std::min(end, is_gap ? piece->offset : end_of(*piece));
    visit(at - offset, next - at, is_gap ? nullptr : piece->memory.data() + (at - piece->offset));
    if (!is_gap) ++piece;
    at = next;
  }
}

Bytes Scattered::find(std::size_t offset, std::size_t size) const {
  Bytes found;
  for_each_part(offset, size, [&](std::size_t, std::size_t length, std::byte* memory) {
    if (length == size && memory != nullptr) found = {nullptr, {memory, size}};
  });
  return found;
}

void Scattered::copy_to(const Bytes& target, std::size_t offset) const {
  for_each_part(offset, target.size(), [&](std::size_t start, std::size_t size, std::byte* memory) {
    memory == nullptr ? std::memset(target.data() + start, 0, size)
                      : std::memcpy(target.data() + start, memory, size);
  });
}

void Scattered::add_to(const Bytes& target, std::size_t offset, std::size_t doubles) const {
  // Adding zero makes a negative zero positive. The all-reduce would do so, and must not differ.
  alignas(double) static std::array<std::byte, 4096> zeros{};
  const auto add_at = [&](std::size_t start, std::span<std::byte> memory) {
    const Bytes sum = target.slice(start, memory.size());
    add(sum, sum, {nullptr, memory}, doubles_in(sum, target, doubles));
  };
  for_each_part(offset, target.size(), [&](std::size_t start, std::size_t size, std::byte* memory) {
    if (memory != nullptr) {
      add_at(start, {memory, size});
      return;
    }
    for (std::size_t at = start; at < start + size;) {
      // No double lies across a multiple of their size.
      const std::size_t length =
          std::min(start + size - at, zeros.size() - ((offset + at) % zeros.size()));
      add_at(at, std::span(zeros).first(length));
      at += length;
    }
  });
}

}  // namespace roost::device
