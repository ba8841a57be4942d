#pragma once

#include <memory>
#include <mutex>
#include <utility>

#include "base/bytes.hpp"
#include "device/device.hpp"

namespace roost::heal {

// Hands out the same memory again once all have let go of it, which they may on any thread.
class Recycler : public std::enable_shared_from_this<Recycler> {
 public:
  Bytes allocate(std::size_t size) {
    std::unique_lock lock(mutex_);
    Bytes block = std::exchange(free_, {});
    lock.unlock();
    if (block.size() < size) block = device::cpu().allocate(size);
    const auto give_back = [block, weak = weak_from_this()](void* /*unused*/) {
      if (const auto self = weak.lock()) {
        const std::scoped_lock held(self->mutex_);
        self->free_ = block;
      }
    };
    return {std::shared_ptr<void>(nullptr, give_back), {block.data(), size}};
  }

 private:
  std::mutex mutex_;
  Bytes free_;
};

}  // namespace roost::heal
