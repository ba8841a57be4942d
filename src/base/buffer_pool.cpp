#include "base/buffer_pool.hpp"

#include <mutex>
#include <utility>
#include <vector>

namespace roost {

struct BufferPool::Spares {
  std::size_t most = 0;
  std::mutex mutex;
  std::vector<Bytes> blocks;
};

BufferPool::BufferPool(std::size_t max_spares, Source source)
    : spares_(std::make_shared<Spares>()), source_(source) {
  spares_->most = max_spares;
}

Bytes BufferPool::allocate(std::size_t size) const {
  Bytes block;
  if (const std::scoped_lock lock(spares_->mutex); !spares_->blocks.empty()) {
    block = std::move(spares_->blocks.back());
    spares_->blocks.pop_back();
  }
  if (block.size() < size) block = source_(size);
  const auto give_back = [block, weak = std::weak_ptr(spares_)](void* /*unused*/) {
    if (const auto spares = weak.lock()) {
      const std::scoped_lock lock(spares->mutex);
      if (spares->blocks.size() < spares->most) spares->blocks.push_back(block);
    }
  };
  return {std::shared_ptr<void>(nullptr, give_back), {block.data(), size}};
}

}  // namespace roost
