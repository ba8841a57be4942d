#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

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
  deadlock,
  raised,   // An actor's method threw. The actor lives on.
  failed,   // An actor has failed or was stopped.
  refused,  // Nothing listens at the address.
  gpu,      // It is missing, full or broken.
};

// Something that can go wrong in a correct program.
class Error : public std::runtime_error {
 public:
  Error(Fault kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  Fault kind() const { return kind_; }

 private:
  Fault kind_;
};

}  // namespace roost
