#define FMT_HEADER_ONLY
#include "base/text.hpp"

#include <fmt/format.h>

namespace roost {

std::string format_erased(fmt::string_view pattern, fmt::format_args values) {
  return fmt::vformat(pattern, values);
}

}  // namespace roost
