#pragma once

#include <string_view>

#include "roost/error.hpp"

namespace roost {

// Returns an error that gives `errno` as the reason why `action` failed.
Error system_error(std::string_view action);

[[noreturn]] void assertion_failed(const char* condition, const char* file, int line);

}  // namespace roost

// Checks for a bug. It stays on in release builds, because going on after a broken invariant could
// corrupt weights.
#define ROOST_ASSERT(condition) \
  ((condition) ? void() : ::roost::assertion_failed(#condition, __FILE__, __LINE__))
