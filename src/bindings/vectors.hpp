#pragma once

// A model has too many tensors to pass each by DLPack in every step, so these take plain addresses
// in the host's memory. The caller keeps the tensors alive.

#include <cstdint>
#include <vector>

#include "device/scattered.hpp"

namespace roost::bindings {

using Numbers = std::vector<std::size_t>;

// All three count bytes. The address 0 stands for zeros.
std::vector<device::Scattered::Piece> pieces_at(const Numbers& offsets, const Numbers& addresses,
                                                const Numbers& sizes);

}  // namespace roost::bindings
