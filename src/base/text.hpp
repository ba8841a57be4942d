#pragma once

#include <fmt/base.h>

#include <string>

namespace roost {

std::string format_erased(fmt::string_view pattern, fmt::format_args values);

// This is fmt::format, except that the heavy part of fmt is compiled only once.
template <typename... Values>
std::string text(fmt::format_string<Values...> pattern, const Values&... values) {
  return format_erased(pattern.get(), fmt::make_format_args(values...));
}

}  // namespace roost
