#pragma once

#include <unistd.h>

#include <memory>
#include <string_view>
#include <utility>

#include "base/clock.hpp"

namespace roost {

// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int number) : number_(number) {}
  Fd(Fd&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Fd() {
    if (number_ >= 0) ::close(number_);
  }

  // Takes the result of a system call, and throws if that failed.
  static Fd checked(int result, std::string_view action);

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

  // Returns false at the timeout, or earlier if a signal arrives.
  bool wait_readable(Duration timeout) const;

 private:
  int number_ = -1;
};

using SharedFd = std::shared_ptr<Fd>;

int poll_timeout(Duration timeout);

}  // namespace roost
