#pragma once

#include <sys/socket.h>

#include <string_view>

#include "net/address.hpp"

namespace roost::net {

// An Address in the form that system calls take. The two conversions are in address.cpp.
struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  template <typename T>
  T* as() {
    return reinterpret_cast<T*>(&storage);
  }
};

// The host must be numeric, so this never blocks.
SocketAddress parse_numeric(std::string_view address);
Address name_of(SocketAddress endpoint);

}  // namespace roost::net
