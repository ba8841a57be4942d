#include "base/bytes.hpp"

namespace roost {

Bytes Bytes::allocate(std::size_t size) {
  // An aligned `new` and a separate count of owners would take several times as long.
  constexpr std::size_t alignment = 64;
  std::size_t room = size + alignment - 1;
  if (room < size) throw std::bad_alloc();
  auto owner = std::make_shared_for_overwrite<std::byte[]>(room);  // NOLINT(*-avoid-c-arrays)
  void* start = owner.get();
  std::align(alignment, size, start, room);
  return {std::move(owner), {static_cast<std::byte*>(start), size}};
}

Bytes Bytes::copy_of(std::string_view data) {
  Bytes bytes = allocate(data.size());
  data.copy(reinterpret_cast<char*>(bytes.data()), data.size());
  return bytes;
}

}  // namespace roost
