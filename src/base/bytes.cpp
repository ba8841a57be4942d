#include "base/bytes.hpp"

#include <algorithm>
#include <new>

namespace roost {

Bytes Bytes::allocate(std::size_t size) {
  static constexpr std::align_val_t alignment{64};
  void* memory = ::operator new(size, alignment);
  std::shared_ptr<void> owner(memory, [](void* block) { ::operator delete(block, alignment); });
  return {std::move(owner), {static_cast<std::byte*>(memory), size}};
}

Bytes Bytes::copy_of(std::string_view data) {
  Bytes bytes = allocate(data.size());
  std::ranges::copy(data, reinterpret_cast<char*>(bytes.data()));
  return bytes;
}

}  // namespace roost
