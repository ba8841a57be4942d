#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace roost {

// Both come from the kernel, so they are unguessable and differ after a fork.
std::string random_bytes(std::size_t count);
std::uint64_t random_id();  // It is never 0.

}  // namespace roost
