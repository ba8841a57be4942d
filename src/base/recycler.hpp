#pragma once

#include <cstddef>
#include <memory>

#include "base/bytes.hpp"

namespace roost {

// Hands out the same memory again once all have let go of it, since fresh pages are slow. Any
// thread. Copies share their spare blocks.
class Recycler {
 public:
  using Source = Bytes (*)(std::size_t size);

  explicit Recycler(std::size_t max_spares, Source source = Bytes::allocate);

  Bytes allocate(std::size_t size) const;

 private:
  struct Spares;

  std::shared_ptr<Spares> spares_;
  Source source_;
};

}  // namespace roost
