#pragma once

#include <cstdlib>
#include <string_view>

namespace roost {

// Returns an environment variable's value, or an empty string if it is not set.
inline std::string_view variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

}  // namespace roost
