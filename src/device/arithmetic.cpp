#include "device/arithmetic.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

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

ROOST_WIDEST_VECTORS void add_doubles(double* sum, const double* left, const double* right,
                                      std::size_t count) {
#pragma omp simd
  for (std::size_t i = 0; i < count; ++i) sum[i] = left[i] + right[i];
}

// Zero times a float is zero only if that is finite, and a sum of zeros is exact in any order.
ROOST_WIDEST_VECTORS bool divide_floats(float* values, std::size_t count, float divisor) {
  float zeros = 0;
#pragma omp simd reduction(+ : zeros)
  for (std::size_t i = 0; i < count; ++i) {
    values[i] /= divisor;
    zeros += values[i] * 0;
  }
  return zeros == 0;
}

// Returns the scale.
ROOST_WIDEST_VECTORS float quantize_block(std::int8_t* levels, const float* values,
                                          std::size_t count) {
  float largest = 0;
  float zeros = 0;
#pragma omp simd reduction(max : largest) reduction(+ : zeros)
  for (std::size_t i = 0; i < count; ++i) {
    largest = std::abs(values[i]) > largest ? std::abs(values[i]) : largest;
    zeros += values[i] * 0;
  }
  const float scale = (largest / INT8_MAX) + zeros;
  if (!std::isnormal(scale)) {
    std::memset(levels, 0, count);
    return scale;
  }
#pragma omp simd
  for (std::size_t i = 0; i < count; ++i) {
    levels[i] = static_cast<std::int8_t>((values[i] / scale) + std::copysign(0.5F, values[i]));
  }
  return scale;
}

ROOST_WIDEST_VECTORS void dequantize_block(float* values, const std::int8_t* levels,
                                           std::size_t count, float scale) {
#pragma omp simd
  for (std::size_t i = 0; i < count; ++i) values[i] = static_cast<float>(levels[i]) * scale;
}

// Calls `visit` with each block's levels, floats, size and scale. The scales lie first.
template <typename Visit>
void for_each_block(const Bytes& vector, const Bytes& quantized, Visit visit) {
  const std::size_t floats = vector.floats().size();
  ROOST_ASSERT(quantized.size() == quantized_size(floats));
  auto* levels = reinterpret_cast<std::int8_t*>(quantized.data() + quantized.size() - floats);
  for (std::size_t block = 0; block < blocks_in(floats); ++block) {
    const std::size_t start = block * quantized_block;
    visit(levels + start, vector.floats().data() + start, std::min(quantized_block, floats - start),
          quantized.floats()[block]);
  }
}

}  // namespace

// Ordinary stores would first read each line of the target from memory.
void copy_past_cache(const Bytes& to, const Bytes& from) {
  ROOST_ASSERT(to.size() == from.size() && !to.gpu() && !from.gpu());
  std::size_t done = 0;
#ifdef __x86_64__
  if (reinterpret_cast<std::uintptr_t>(to.data()) % sizeof(__m128i) == 0) {
    for (; done + sizeof(__m128i) <= to.size(); done += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to.data() + done),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from.data() + done)));
    }
    _mm_sfence();
  }
#endif
  std::copy(from.data() + done, from.data() + from.size(), to.data() + done);
}

void add(const Bytes& sum, const Bytes& left, const Bytes& right, std::size_t doubles) {
  ROOST_ASSERT(sum.size() == left.size() && sum.size() == right.size());
  const std::size_t split = sum.size() - (doubles * sizeof(double));
  add_floats(sum.floats().data(), left.floats().data(), right.floats().data(),
             split / sizeof(float));
  const auto end_of = [&](const Bytes& vector) {
    return reinterpret_cast<double*>(vector.data() + split);
  };
  add_doubles(end_of(sum), end_of(left), end_of(right), doubles);
}

void zero(const Bytes& vector) { std::ranges::fill(vector.floats(), 0.0F); }

bool divide(const Bytes& vector, float divisor) {
  return divide_floats(vector.floats().data(), vector.floats().size(), divisor);
}

std::string sample(std::span<const std::span<std::byte>> arrays, std::size_t element_size,
                   std::size_t most) {
  std::string samples(arrays.size() * most * element_size, 0);
  std::size_t size = 0;
  for (const std::span<std::byte> array : arrays) {
    const std::size_t stride = ((array.size() / element_size / most) + 1) * element_size;
    for (std::size_t at = 0; at < array.size(); at += stride, size += element_size) {
      // With a constant size it is one instruction, so that many misses of the cache overlap.
      element_size == sizeof(float) ? std::memcpy(&samples[size], &array[at], sizeof(float))
                                    : std::memcpy(&samples[size], &array[at], element_size);
    }
  }
  samples.resize(size);
  return samples;
}

Bytes quantize(const Bytes& vector) {
  Bytes quantized = Bytes::allocate(quantized_size(vector.floats().size()));
  for_each_block(vector, quantized,
                 [](std::int8_t* levels, const float* values, std::size_t count, float& scale) {
                   scale = quantize_block(levels, values, count);
                 });
  return quantized;
}

void dequantize(const Bytes& vector, const Bytes& quantized) {
  for_each_block(vector, quantized,
                 [](const std::int8_t* levels, float* values, std::size_t count, float scale) {
                   dequantize_block(values, levels, count, scale);
                 });
}

}  // namespace roost::device
