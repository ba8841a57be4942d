#include "base/log.hpp"

#include <unistd.h>

#include "base/text.hpp"

namespace roost {

void warn(std::string_view message) {
  const std::string line = text("roost[{}]: {}\n", ::getpid(), message);
  [[maybe_unused]] const auto written = ::write(STDERR_FILENO, line.data(), line.size());
}

}  // namespace roost
