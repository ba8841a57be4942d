#pragma once

// The binary form of messages. An aggregate is its fields in order; numbers are little-endian;
// strings and vectors have a 32-bit count; optionals and variants have a one-byte tag. An enum
// needs a function `last_value(Enum)` beside it, so that a peer's value can be checked.
// Changing a message changes the protocol: raise `protocol_version`.

#include <bit>
#include <boost/pfr/core.hpp>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "base/error.hpp"

namespace roost::net {

constexpr std::uint32_t protocol_version = 1;

static_assert(std::endian::native == std::endian::little);

template <typename T>
concept Scalar = std::is_arithmetic_v<T> || std::is_enum_v<T>;

template <typename T>
concept Aggregate = std::is_aggregate_v<T>;

class Encoder {
 public:
  std::string finish() { return std::move(output_); }

  template <Scalar T>
  void put(const T& value) {
    output_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  template <Aggregate T>
  void put(const T& value) {
    boost::pfr::for_each_field(value, [this](const auto& field) { this->put(field); });
  }
  void put(const std::string& value) {
    put_count(value.size());
    output_ += value;
  }
  template <typename T>
  void put(const std::vector<T>& values) {
    put_count(values.size());
    for (const T& value : values) put(value);
  }
  template <typename T>
  void put(const std::optional<T>& value) {
    put(value.has_value());
    if (value) put(*value);
  }
  template <typename T>
  void put(const std::shared_ptr<const T>& value) {
    put(value != nullptr);
    if (value) put(*value);
  }
  template <typename... Ts>
  void put(const std::variant<Ts...>& value) {
    put(static_cast<std::uint8_t>(value.index()));
    std::visit([this](const auto& chosen) { this->put(chosen); }, value);
  }

 private:
  void put_count(std::size_t count) {
    if (count > UINT32_MAX) throw Error(Fault::limit, "a message field is larger than 4 GiB");
    put(static_cast<std::uint32_t>(count));
  }

  std::string output_;
};

class Decoder {
 public:
  explicit Decoder(std::string_view input) : input_(input) {}

  void finish() const { require(input_.empty()); }

  template <Scalar T>
  void get(T& value) {
    if constexpr (std::is_same_v<T, bool>) {
      value = tag(1) == 1;
    } else if constexpr (std::is_enum_v<T>) {
      static_assert(sizeof(T) == 1);
      value = static_cast<T>(tag(static_cast<std::size_t>(last_value(T{}))));
    } else {
      take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    }
  }
  template <Aggregate T>
  void get(T& value) {
    boost::pfr::for_each_field(value, [this](auto& field) { this->get(field); });
  }
  void get(std::string& value) { value = take(count()); }
  template <typename T>
  void get(std::vector<T>& values) {
    // Grows with what is really there, not with the count that the peer claims.
    for (std::uint32_t left = count(); left > 0; --left) get(values.emplace_back());
  }
  template <typename T>
  void get(std::optional<T>& value) {
    if (tag(1) == 1) get(value.emplace());
  }
  template <typename T>
  void get(std::shared_ptr<const T>& value) {
    if (tag(1) == 0) return;
    auto fresh = std::make_shared<T>();
    get(*fresh);
    value = std::move(fresh);
  }
  template <typename... Ts>
  void get(std::variant<Ts...>& value) {
    const std::size_t chosen = tag(sizeof...(Ts) - 1);
    std::size_t index = 0;
    ((index++ == chosen ? get(value.template emplace<Ts>()) : void()), ...);
  }

 private:
  static void require(bool condition) {
    if (!condition) throw Error(Fault::protocol, "received a malformed message");
  }
  std::string_view take(std::size_t size) {
    require(size <= input_.size());
    const std::string_view taken = input_.substr(0, size);
    input_.remove_prefix(size);
    return taken;
  }
  std::uint8_t tag(std::size_t highest) {
    const auto value = static_cast<std::uint8_t>(take(1).front());
    require(value <= highest);
    return value;
  }
  std::uint32_t count() {
    std::uint32_t value = 0;
    get(value);
    require(value <= input_.size());
    return value;
  }

  std::string_view input_;
};

template <typename T>
std::string encode(const T& value) {
  Encoder encoder;
  encoder.put(value);
  return encoder.finish();
}

template <typename T>
T decode(std::string_view input) {
  Decoder decoder(input);
  T value{};
  decoder.get(value);
  decoder.finish();
  return value;
}

}  // namespace roost::net
