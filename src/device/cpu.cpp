#include <cstring>

#include "device/device.hpp"

// The choice between clones is made while loading, before ThreadSanitizer is ready.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(__clang__)
#define ROOST_WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define ROOST_WIDEST_VECTORS
#endif

namespace roost::device {
namespace {

// Elements are independent, so the vector width cannot change a bit.
ROOST_WIDEST_VECTORS void add_floats(float* sum, const float* left, const float* right,
                                     std::size_t count) {
#pragma omp simd
  for (std::size_t i = 0; i < count; ++i) sum[i] = left[i] + right[i];
}

class Cpu final : public Device {
 public:
  Bytes allocate(std::size_t size) const override { return Bytes::allocate(size); }

  void copy(const Bytes& to, const Bytes& from) const override {
    ROOST_ASSERT(to.size() == from.size());
    if (!to.empty()) std::memcpy(to.data(), from.data(), to.size());
  }

  void add(const Bytes& sum, const Bytes& left, const Bytes& right) const override {
    ROOST_ASSERT(sum.size() == left.size() && sum.size() == right.size());
    add_floats(sum.floats().data(), left.floats().data(), right.floats().data(),
               sum.floats().size());
  }
};

}  // namespace

const Device& cpu() {
  static const Cpu instance;
  return instance;
}

}  // namespace roost::device
