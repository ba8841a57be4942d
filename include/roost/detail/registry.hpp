#pragma once

// Every process runs the same program, so a constructor or method that it mentions anywhere is
// registered in all of them before main(), under the same name.

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <typeinfo>
#include <utility>

#include "roost/codec.hpp"
#include "roost/program.hpp"

namespace roost::detail {

struct Behaviour {
  std::shared_ptr<void> object;
  std::function<bool(const MeshFailure&)> supervise;
  std::function<bool(const std::string&)> handle_undeliverable;
  std::function<void()> cleanup;
};

using Construct = Behaviour (*)(std::string_view arguments);
using Invoke = std::string (*)(void* object, std::string_view arguments);

// These return the name.
std::string register_constructor(const std::type_info& id, Construct construct) noexcept;
std::string register_method(const std::type_info& id, Invoke invoke) noexcept;

// The type in which an argument travels.
template <typename T>
using Owned = std::conditional_t<std::is_convertible_v<T, std::string_view>, std::string,
                                 std::remove_cvref_t<T>>;

// Converts an argument only if it is not yet of that type.
template <typename T>
void put_as(codec::Encoder& encoder, const std::type_identity_t<T>& value) {
  encoder.put(value);
}

template <typename... Types>
struct Arguments {
  template <typename... Given>
  static std::string encode(const Given&... given) {
    static_assert(sizeof...(Given) == sizeof...(Types), "wrong number of arguments");
    codec::Encoder encoder;
    (put_as<Types>(encoder, given), ...);
    return encoder.finish();
  }
  static std::tuple<Types...> decode(std::string_view bytes) {
    return codec::decode<std::tuple<Types...>>(bytes);
  }
};

template <typename Actor, typename... Types>
struct Constructor : Arguments<Types...> {
  static Behaviour construct(std::string_view bytes) {
    const auto actor =
        std::apply([](Types&&... values) { return std::make_shared<Actor>(std::move(values)...); },
                   Arguments<Types...>::decode(bytes));
    Behaviour behaviour{actor, {}, {}, {}};
    if constexpr (requires { &Actor::supervise; }) {
      behaviour.supervise = std::bind_front(&Actor::supervise, actor.get());
    }
    if constexpr (requires { &Actor::handle_undeliverable; }) {
      behaviour.handle_undeliverable = std::bind_front(&Actor::handle_undeliverable, actor.get());
    }
    if constexpr (requires { &Actor::cleanup; }) {
      behaviour.cleanup = std::bind_front(&Actor::cleanup, actor.get());
    }
    return behaviour;
  }

  static inline const std::string name = register_constructor(typeid(Constructor), construct);
};

template <typename Returned, typename... Parameters>
struct Signature : Arguments<Owned<Parameters>...> {
  using Result = std::conditional_t<std::is_void_v<Returned>, void, Owned<Returned>>;
};

template <typename R, typename Class, typename... Parameters>
Signature<R, Parameters...> signature_of(R (Class::*)(Parameters...));
template <typename R, typename Class, typename... Parameters>
Signature<R, Parameters...> signature_of(R (Class::*)(Parameters...) const);

template <typename Actor, auto method>
struct Method : decltype(signature_of(method)) {
  using Base = decltype(signature_of(method));

  static std::string invoke(void* object, std::string_view bytes) {
    auto arguments = Base::decode(bytes);
    const auto run = [object](auto&... values) -> decltype(auto) {
      return (static_cast<Actor*>(object)->*method)(std::move(values)...);
    };
    if constexpr (std::is_void_v<typename Base::Result>) {
      std::apply(run, arguments);
      return {};
    } else {
      return codec::encode(typename Base::Result(std::apply(run, arguments)));
    }
  }

  static inline const std::string name = register_method(typeid(Method), invoke);
};

}  // namespace roost::detail
