#include "bindings/vectors.hpp"

#include <nanobind/stl/vector.h>

#include "base/hash.hpp"
#include "bindings/tensors.hpp"
#include "device/arithmetic.hpp"
#include "device/parallel.hpp"
#include "heal/payload.hpp"
#include "net/codec.hpp"

namespace roost::bindings {
namespace {

constexpr std::size_t worth_threads = std::size_t{16} << 20;

std::vector<std::span<std::byte>> memory_at(const Numbers& addresses, const Numbers& sizes) {
  ROOST_ASSERT(addresses.size() == sizes.size());
  std::vector<std::span<std::byte>> arrays(addresses.size());
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    auto* const start = reinterpret_cast<std::byte*>(addresses[index]);
    if (start != nullptr) arrays[index] = {start, sizes[index]};
  }
  return arrays;
}

std::uint64_t checksum_of(const std::vector<Bytes>& arrays) {
  const WithoutGil released;
  std::vector<std::uint64_t> sums(arrays.size());
  const auto hash_one = [&](std::size_t i) {
    sums[i] = checksum(device::on_host(arrays[i]).chars());
  };
  std::size_t size = 0;
  for (const Bytes& array : arrays) size += array.size();
  if (size >= worth_threads) {
    device::parallel_for(arrays.size(), hash_one);
  } else {
    for (std::size_t index = 0; index < arrays.size(); ++index) hash_one(index);
  }
  std::uint64_t all = 0;
  for (const std::uint64_t sum : sums) all = hash_of({all, sum});
  return all;
}

}  // namespace

std::vector<device::Scattered::Piece> pieces_at(const Numbers& offsets, const Numbers& addresses,
                                                const Numbers& sizes) {
  ROOST_ASSERT(offsets.size() == addresses.size());
  std::vector<device::Scattered::Piece> pieces;
  pieces.reserve(offsets.size());
  for (const std::span<std::byte> memory : memory_at(addresses, sizes)) {
    pieces.push_back({offsets[pieces.size()], memory});
  }
  return pieces;
}

void bind_vectors(nb::module_& module) {
  module.def(
      "checksum",
      [](const std::vector<ByteArray>& arrays) {
        return checksum_of(convert_each(arrays, view_of));
      },
      nb::sig("def checksum(arrays: collections.abc.Sequence[object], /) -> int"));
  module.def("checksum_at", [](const Numbers& addresses, const Numbers& sizes) {
    const auto as_bytes = [](std::span<std::byte> memory) { return Bytes(nullptr, memory); };
    return checksum_of(convert_each(memory_at(addresses, sizes), as_bytes));
  });
  module.def(
      "sample",
      [](const Numbers& addresses, const Numbers& sizes, std::size_t element_size,
         std::size_t most) {
        const std::string samples = device::sample(memory_at(addresses, sizes), element_size, most);
        return nb::bytearray(samples.data(), samples.size());
      },
      nb::arg("addresses"), nb::arg("sizes"), nb::arg("element_size"), nb::arg("most"));
  module.def(
      "gather",
      [](const ByteArray& vector, std::size_t doubles, std::size_t begin, std::size_t end,
         const Numbers& offsets, const Numbers& addresses, const Numbers& sizes, bool adds) {
        const WithoutGil released;
        device::Scattered pieces;
        pieces.append(pieces_at(offsets, addresses, sizes));
        const Bytes whole = view_of(vector);
        const Bytes target = whole.slice(begin, end - begin);
        adds ? pieces.add_to(target, begin, device::doubles_in(target, whole, doubles))
             : pieces.copy_to(target, begin);
      },
      nb::sig("def gather(vector: object, doubles: int, begin: int, end: int, offsets: list[int], "
              "addresses: list[int], sizes: list[int], adds: bool, /) -> None"));
  module.def("hash_of", [](const std::vector<std::uint64_t>& messages) {
    return checksum(net::encode(messages));
  });
  module.def(
      "divide",
      [](const ByteArray& vector, float divisor) {
        const WithoutGil released;
        return device::divide(view_of(vector), divisor);
      },
      nb::sig("def divide(vector: object, divisor: float, /) -> bool"));
  module.def(
      "copy_parts",
      [](const std::vector<ByteArray>& arrays, const ByteArray& spare) {
        std::vector<Bytes> parts = convert_each(arrays, view_of);
        {
          const WithoutGil released;
          const heal::Layout layout(heal::sizes_of(parts));
          parts = layout.parts_of(layout.cut(parts, {0, layout.size()}, view_of(spare)));
        }
        return convert_each(parts, lend);
      },
      nb::sig("def copy_parts(arrays: collections.abc.Sequence[object], spare: object, /) "
              "-> list[object]"));
  module.def("prefaulted_memory", [](std::size_t size) {
    Bytes memory;
    {
      const WithoutGil released;
      memory = heal::prefaulted_memory(size);
    }
    return lend(memory);
  });
}

}  // namespace roost::bindings
