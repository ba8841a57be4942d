#pragma once

// Tensors cross by DLPack, as flat bytes, so nothing here depends on torch's version.

#include <nanobind/ndarray.h>

#include "bindings/support.hpp"

namespace roost::bindings {

using ByteArray = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

inline nb::object lend(const Bytes& bytes) {
  auto* held = new Bytes(bytes);
  const nb::capsule owner(held,
                          [](void* pointer) noexcept { delete static_cast<Bytes*>(pointer); });
  return nb::cast(
      nb::ndarray<nb::array_api, std::uint8_t, nb::ndim<1>>(held->data(), {held->size()}, owner));
}

// Valid only while the caller holds the array, so that no other thread ever needs the GIL.
inline Bytes view_of(const ByteArray& array) {
  return {nullptr, {reinterpret_cast<std::byte*>(array.data()), array.size()}};
}

}  // namespace roost::bindings
