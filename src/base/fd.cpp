#include "base/fd.hpp"

#include <poll.h>

#include <algorithm>
#include <climits>
#include <cstdint>

#include "base/error.hpp"

namespace roost {

Fd Fd::checked(int result, std::string_view action) {
  if (result < 0) throw system_error(action);
  return Fd(result);
}

bool Fd::wait_readable(Duration timeout) const {
  pollfd request{.fd = number_, .events = POLLIN, .revents = 0};
  return ::poll(&request, 1, poll_timeout(timeout)) > 0;
}

int poll_timeout(Duration timeout) {
  const std::int64_t milliseconds = std::chrono::ceil<std::chrono::milliseconds>(timeout).count();
  return static_cast<int>(std::clamp<std::int64_t>(milliseconds, 0, INT_MAX));
}

}  // namespace roost
