#include "base/error.hpp"

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "base/log.hpp"
#include "base/text.hpp"

namespace roost {

Error system_error(std::string_view action) {
  const int code = errno;
  const char* remedy = code == EMFILE ? "; raise the limit with `ulimit -n`" : "";
  return {Fault::system,
          text("cannot {}: {}{}", action, std::generic_category().message(code), remedy)};
}

void assertion_failed(const char* condition, const char* file, int line) {
  warn(text("internal error at {}:{}: expected {}", file, line, condition));
  std::abort();
}

}  // namespace roost
