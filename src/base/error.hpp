#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace roost {

enum class Fault : std::uint8_t {
  invalid_argument,
  system,        // The operating system refused.
  protocol,      // A peer sent something malformed.
  unauthorized,  // A peer lacks the job's token.
  disconnected,
  timeout,
  limit,  // A stated bound was passed.
  aborted,
};

// Something that can go wrong in a correct program. Bugs use ROOST_ASSERT instead.
class Error : public std::runtime_error {
 public:
  Error(Fault kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  Fault kind() const { return kind_; }

 private:
  Fault kind_;
};

// Describes `errno` as the reason why `action` failed.
Error system_error(std::string_view action);

[[noreturn]] void assertion_failed(const char* condition, const char* file, int line);

}  // namespace roost

// Stays on in release builds: going on after a broken invariant could corrupt weights.
#define ROOST_ASSERT(condition) \
  ((condition) ? void() : ::roost::assertion_failed(#condition, __FILE__, __LINE__))
