#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace roost {

namespace detail {

struct Pending;
using PendingPtr = std::shared_ptr<const Pending>;

// Blocks, and gives what each rank returned. The views last as long as `pending`.
std::vector<std::string_view> results_of(const Pending& pending,
                                         std::optional<std::chrono::nanoseconds> timeout);

}  // namespace detail

// The outcome of something under way. Any thread may wait for it, any number of times.
template <typename T>
class Future {
 public:
  using Decode = T (*)(const std::vector<std::string_view>&);

  Future(detail::PendingPtr pending, Decode decode)
      : pending_(std::move(pending)), decode_(decode) {}

  // Throws an Error: `raised` if the method threw, `failed` if the actor is gone, and `timeout`,
  // which cancels nothing.
  T get(std::optional<std::chrono::nanoseconds> timeout = {}) const {
    return decode_(detail::results_of(*pending_, timeout));
  }

 private:
  detail::PendingPtr pending_;
  Decode decode_;
};

}  // namespace roost
