#pragma once

// Tensors cross by DLPack, as flat bytes, so nothing here depends on torch's version. It orders no
// streams: that is the caller's business.

#include <nanobind/ndarray.h>

#include "bindings/support.hpp"
#include "device/driver.hpp"

namespace roost::bindings {

using ByteArray = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig>;

inline int dlpack_type_of_gpus() {
  const bool is_rocm = device::survey().platform == device::Platform::rocm;
  return is_rocm ? nb::device::rocm::value : nb::device::cuda::value;
}

inline nb::object lend(const Bytes& bytes) {
  auto* held = new Bytes(bytes);
  const nb::capsule owner(held,
                          [](void* pointer) noexcept { delete static_cast<Bytes*>(pointer); });
  return nb::cast(nb::ndarray<nb::array_api, std::uint8_t, nb::ndim<1>>(
      held->data(), {held->size()}, owner, {}, nb::dtype<std::uint8_t>(),
      bytes.gpu() ? dlpack_type_of_gpus() : nb::device::cpu::value, bytes.gpu().value_or(0)));
}

// Valid only while the caller holds the array, so that no other thread ever needs the GIL.
inline Bytes view_of(const ByteArray& array) {
  const int type = array.device_type();
  const bool is_on_gpu = type == nb::device::cuda::value || type == nb::device::rocm::value;
  if (!is_on_gpu && type != nb::device::cpu::value && type != nb::device::cuda_host::value &&
      type != nb::device::rocm_host::value) {
    throw Error(Fault::invalid_argument,
                "a tensor is neither on the CPU nor on a GPU of AMD or NVIDIA");
  }
  return Bytes::at(is_on_gpu ? std::optional(array.device_id()) : std::nullopt, nullptr,
                   {reinterpret_cast<std::byte*>(array.data()), array.size()});
}

}  // namespace roost::bindings
