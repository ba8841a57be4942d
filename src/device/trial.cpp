#include <algorithm>

#include "base/text.hpp"
#include "device/driver.hpp"

namespace roost::device {

void try_gpu(int ordinal) {
  constexpr std::size_t size = 4096;
  const Bytes values = Bytes::allocate(size);
  std::ranges::fill(values.floats(), 1.5F);
  const Bytes vector = gpu(ordinal).allocate(size);
  copy(vector, values);
  const auto stream = gpu(ordinal).make_stream();
  stream->add(vector, vector, vector, 0);
  stream->finish();
  copy(values, vector);
  if (!std::ranges::all_of(values.floats(), [](float sum) { return sum == 3; })) {
    throw Error(Fault::gpu, text("GPU {} gives wrong sums", ordinal));
  }
}

}  // namespace roost::device
