#pragma once

#include <string_view>

#include "roost/error.hpp"

namespace roost {

// Describes `errno` as the reason why `action` failed.
Error system_error(std::string_view action);

[[noreturn]] void assertion_failed(const char* condition, const char* file, int line);

}  // namespace roost

// For bugs. Stays on in release builds: going on after a broken invariant could corrupt weights.
#define ROOST_ASSERT(condition) \
  ((condition) ? void() : ::roost::assertion_failed(#condition, __FILE__, __LINE__))
