#pragma once

#include <string_view>

namespace roost {

// Writes one line to standard error with a single write. It may be called from any thread.
void warn(std::string_view message);

}  // namespace roost
