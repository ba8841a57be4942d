#include <cxxabi.h>

#include <cstdlib>
#include <map>

#include "api/process.hpp"

namespace roost {
namespace {

// Written before main(), and only read after.
template <typename Function>
std::map<std::string, Function>& table() {
  static auto* const entries = new std::map<std::string, Function>();
  return *entries;
}

template <typename Function>
std::string add(const std::type_info& id, Function function) {
  // Classes in the unnamed namespaces of two files can have one name.
  std::string name = id.name();
  while (!table<Function>().emplace(name, function).second) name += ' ';
  return name;
}

template <typename Function>
Function find(const std::string& name) {
  const auto found = table<Function>().find(name);
  if (found != table<Function>().end()) return found->second;
  throw Error(Fault::invalid_argument, "this host's program lacks " + api::readable(name) +
                                           "; run the same program on every host");
}

}  // namespace

std::string detail::register_constructor(const std::type_info& id, Construct construct) noexcept {
  return add(id, construct);
}

std::string detail::register_method(const std::type_info& id, Invoke invoke) noexcept {
  return add(id, invoke);
}

detail::Construct api::constructor_named(const std::string& name) {
  return find<detail::Construct>(name);
}

detail::Invoke api::method_named(const std::string& name) { return find<detail::Invoke>(name); }

std::string api::readable(const std::string& method) {
  std::string mangled = method.substr(0, method.find(' '));
  const std::unique_ptr<char, void (*)(void*)> plain(
      abi::__cxa_demangle(mangled.c_str(), nullptr, nullptr, nullptr), std::free);
  if (!plain) return mangled;
  // roost::detail::Method<Counter, &Counter::add>
  const std::string whole = plain.get();
  const std::size_t start = whole.find(", &");
  return start == std::string::npos ? whole : whole.substr(start + 3, whole.size() - start - 4);
}

}  // namespace roost
