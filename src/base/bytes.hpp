#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "base/error.hpp"
#include "base/fd.hpp"

namespace roost {

// A view of memory that keeps the memory alive. Copies and slices share it.
class Bytes {
 public:
  Bytes() = default;
  Bytes(std::shared_ptr<void> owner, std::span<std::byte> span, SharedFd file = {})
      : owner_(std::move(owner)), span_(span), file_(std::move(file)) {}

  // Uninitialised, and aligned for vector instructions.
  static Bytes allocate(std::size_t size);
  static Bytes copy_of(std::string_view data);

  std::byte* data() const { return span_.data(); }
  std::size_t size() const { return span_.size(); }
  bool empty() const { return span_.empty(); }
  // Set if this is a mapping of shared memory. Descriptors are few, so slices do without.
  const SharedFd& file() const { return file_; }
  Bytes without_file() const { return {owner_, span_}; }

  std::string_view chars() const { return {reinterpret_cast<const char*>(data()), size()}; }
  std::span<float> floats() const {
    return {reinterpret_cast<float*>(data()), size() / sizeof(float)};
  }

  Bytes slice(std::size_t offset, std::size_t length) const {
    ROOST_ASSERT(offset <= size() && length <= size() - offset);
    return {owner_, span_.subspan(offset, length)};
  }

 private:
  std::shared_ptr<void> owner_;
  std::span<std::byte> span_;
  SharedFd file_;
};

}  // namespace roost
