#pragma once

#include <string_view>

namespace roost {

// Writes one line to standard error, in one piece. Any thread.
void warn(std::string_view message);

}  // namespace roost
