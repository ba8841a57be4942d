#pragma once

// The binary form of messages. Numbers are little-endian; strings, vectors and maps have a 32-bit
// count; optionals and variants have a one-byte tag; tuples and structs are their fields in order.
//
// A struct lists its fields:     auto fields() { return std::tie(name, size); }
// An enum has one byte, and beside it a function `last_value(Enum)` to check a peer's value by.

#include <bit>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "roost/error.hpp"

namespace roost::codec {

static_assert(std::endian::native == std::endian::little);

// Of containers within containers. It keeps a recursive type from overflowing the stack.
constexpr int max_nesting = 200;

// Specialised for each kind of type that is made of fields.
template <typename T>
struct Fields;

template <typename T>
concept ListsFields = requires(T value) { value.fields(); };

template <ListsFields T>
struct Fields<T> {
  static auto of(T& value) { return value.fields(); }
};

template <typename... Ts>
struct Fields<std::tuple<Ts...>> {
  static auto& of(std::tuple<Ts...>& value) { return value; }
};

template <typename First, typename Second>
struct Fields<std::pair<First, Second>> {
  static auto& of(std::pair<First, Second>& value) { return value; }
};

template <typename T>
concept Scalar = std::is_arithmetic_v<T> || std::is_enum_v<T>;

template <typename T>
concept Composite = requires(T value) { Fields<T>::of(value); };

// A vector of these is copied in one piece.
template <typename T>
concept Number = std::is_arithmetic_v<T> && !std::is_same_v<T, bool>;

class Nesting {
 public:
  explicit Nesting(int& depth) : depth_(depth) {
    if (++depth_ > max_nesting) {
      throw Error(Fault::limit, "a message is nested more than 200 deep; flatten it");
    }
  }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

// NOLINTBEGIN(misc-no-recursion): Nesting bounds it.
class Encoder {
 public:
  std::string finish() {
    output_.resize(size_);
    return std::move(output_);
  }

  template <Scalar T>
  void put(const T& value) {
    append(&value, sizeof value);
  }
  template <Composite T>
  void put(const T& value) {
    // One `fields()` serves both directions; nothing is written through it here.
    std::apply([this](const auto&... fields) { (this->put(fields), ...); },
               Fields<T>::of(const_cast<T&>(value)));
  }
  template <typename Count, typename Period>
  void put(const std::chrono::duration<Count, Period>& value) {
    put(value.count());
  }
  void put(const std::string& value) {
    put_count(value.size());
    append(value.data(), value.size());
  }
  template <typename T>
  void put(const std::vector<T>& values) {
    const Nesting nesting(depth_);
    put_count(values.size());
    if constexpr (Number<T>) {
      if (!values.empty()) append(values.data(), values.size() * sizeof(T));
    } else {
      for (const T& value : values) put(value);
    }
  }
  template <typename Key, typename Value>
  void put(const std::map<Key, Value>& entries) {
    const Nesting nesting(depth_);
    put_count(entries.size());
    for (const auto& entry : entries) put(entry);
  }
  template <typename T>
  void put(const std::optional<T>& value) {
    put(value.has_value());
    if (value) put(*value);
  }
  template <typename T>
  void put(const std::shared_ptr<const T>& value) {
    const Nesting nesting(depth_);
    put(value != nullptr);
    if (value) put(*value);
  }
  template <typename... Ts>
  void put(const std::variant<Ts...>& value) {
    put(static_cast<std::uint8_t>(value.index()));
    std::visit([this](const auto& chosen) { this->put(chosen); }, value);
  }

 private:
  // Unlike std::string::append, this is inlined, to a comparison and a store for a number.
  void append(const void* data, std::size_t size) {
    if (size > output_.size() - size_) output_.resize((2 * size_) + size + 256);
    std::memcpy(output_.data() + size_, data, size);
    size_ += size;
  }
  void put_count(std::size_t count) {
    if (count > UINT32_MAX) throw Error(Fault::limit, "a message field has over 2^32 elements");
    put(static_cast<std::uint32_t>(count));
  }

  std::string output_;
  std::size_t size_ = 0;
  int depth_ = 0;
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
      const std::string_view bytes = take(sizeof value);
      std::memcpy(&value, bytes.data(), bytes.size());
    }
  }
  template <Composite T>
  void get(T& value) {
    std::apply([this](auto&... fields) { (this->get(fields), ...); }, Fields<T>::of(value));
  }
  template <typename Count, typename Period>
  void get(std::chrono::duration<Count, Period>& value) {
    value = std::chrono::duration<Count, Period>(next<Count>());
  }
  void get(std::string& value) { value = take(count()); }
  // Containers grow with what is really there, not with the count that the peer claims.
  template <typename T>
  void get(std::vector<T>& values) {
    const Nesting nesting(depth_);
    values.clear();
    if constexpr (Number<T>) {
      const std::string_view bytes = take(count() * sizeof(T));
      values.resize(bytes.size() / sizeof(T));
      bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
    } else {
      for (std::uint32_t left = count(); left > 0; --left) values.push_back(next<T>());
    }
  }
  template <typename Key, typename Value>
  void get(std::map<Key, Value>& entries) {
    const Nesting nesting(depth_);
    entries.clear();
    for (std::uint32_t left = count(); left > 0; --left) {
      entries.insert(next<std::pair<Key, Value>>());
    }
  }
  template <typename T>
  void get(std::optional<T>& value) {
    value.reset();
    if (tag(1) == 1) get(value.emplace());
  }
  template <typename T>
  void get(std::shared_ptr<const T>& value) {
    const Nesting nesting(depth_);
    value = tag(1) == 1 ? std::make_shared<T>(next<T>()) : nullptr;
  }
  template <typename... Ts>
  void get(std::variant<Ts...>& value) {
    const std::size_t chosen = tag(sizeof...(Ts) - 1);
    std::size_t index = 0;
    ((index++ == chosen ? get(value.template emplace<Ts>()) : void()), ...);
  }

  template <typename T>
  T next() {
    T value{};
    get(value);
    return value;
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
    const auto value = next<std::uint32_t>();
    require(value <= input_.size());
    return value;
  }

  std::string_view input_;
  int depth_ = 0;
};
// NOLINTEND(misc-no-recursion)

template <typename T>
std::string encode(const T& value) {
  Encoder encoder;
  encoder.put(value);
  return encoder.finish();
}

template <typename T>
T decode(std::string_view input) {
  Decoder decoder(input);
  auto value = decoder.next<T>();
  decoder.finish();
  return value;
}

}  // namespace roost::codec
