#pragma once

#include <cstddef>
#include <memory>
#include <optional>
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

  // Refers to the memory of that GPU, or of the host without one. Only the device layer may access
  // a GPU's memory.
  static Bytes at(std::optional<int> gpu, std::shared_ptr<void> owner, std::span<std::byte> span) {
    Bytes bytes(std::move(owner), span);
    bytes.gpu_ = gpu;
    return bytes;
  }

  // The memory is uninitialised, and aligned for vector instructions.
  static Bytes allocate(std::size_t size);
  static Bytes copy_of(std::string_view data);

  std::byte* data() const { return span_.data(); }
  std::size_t size() const { return span_.size(); }
  bool empty() const { return span_.empty(); }
  std::optional<int> gpu() const { return gpu_; }
  // It is set if this is a mapping of shared memory. Slices do not keep it, since descriptors are
  // scarce.
  const SharedFd& file() const { return file_; }
  Bytes without_file() const { return at(gpu_, owner_, span_); }

  std::string_view chars() const {
    ROOST_ASSERT(!gpu_);
    return {reinterpret_cast<const char*>(data()), size()};
  }
  std::span<float> floats() const {
    ROOST_ASSERT(!gpu_);
    return {reinterpret_cast<float*>(data()), size() / sizeof(float)};
  }

  Bytes slice(std::size_t offset, std::size_t length) const {
    ROOST_ASSERT(offset <= size() && length <= size() - offset);
    return at(gpu_, owner_, span_.subspan(offset, length));
  }

 private:
  std::shared_ptr<void> owner_;
  std::span<std::byte> span_;
  SharedFd file_;
  std::optional<int> gpu_;
};

}  // namespace roost
