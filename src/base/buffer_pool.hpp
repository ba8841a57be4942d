#pragma once

#include <cstddef>
#include <memory>

#include "base/bytes.hpp"

namespace roost {

// A pool of buffers, since fresh pages are slow. A buffer returns to the pool when its last user
// lets go of it. It is thread-safe, and copies of it share the pool.
class BufferPool {
 public:
  using Source = Bytes (*)(std::size_t size);

  explicit BufferPool(std::size_t max_spares, Source source = Bytes::allocate);

  Bytes allocate(std::size_t size) const;

 private:
  struct Spares;

  std::shared_ptr<Spares> spares_;
  Source source_;
};

}  // namespace roost
