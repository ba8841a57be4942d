#include "net/socket.hpp"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstddef>
#include <string_view>

#include "base/error.hpp"
#include "base/random.hpp"
#include "base/text.hpp"

namespace roost::net {
namespace {

constexpr std::string_view unix_scheme = "ipc://@";
constexpr std::string_view tcp_scheme = "tcp://";
constexpr std::size_t unix_name_offset = offsetof(sockaddr_un, sun_path) + 1;

struct Endpoint {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  template <typename T>
  T* as() {
    return reinterpret_cast<T*>(&storage);
  }
};

bool parse_unix(std::string_view name, Endpoint& endpoint) {
  auto* local = endpoint.as<sockaddr_un>();
  if (name.empty() || name.size() >= sizeof local->sun_path) return false;
  local->sun_family = AF_UNIX;
  name.copy(&local->sun_path[1], name.size());
  endpoint.size = static_cast<socklen_t>(unix_name_offset + name.size());
  return true;
}

bool parse_tcp(std::string_view host_and_port, Endpoint& endpoint) {
  const std::size_t colon = host_and_port.rfind(':');
  if (colon == std::string_view::npos) return false;
  const std::string host(host_and_port.substr(0, colon));
  const char* end = host_and_port.data() + host_and_port.size();
  std::uint16_t port = 0;
  const auto parsed = std::from_chars(host_and_port.data() + colon + 1, end, port);
  auto* internet = endpoint.as<sockaddr_in>();
  internet->sin_family = AF_INET;
  internet->sin_port = htons(port);
  endpoint.size = sizeof *internet;
  return parsed.ec == std::errc() && parsed.ptr == end &&
         ::inet_pton(AF_INET, host.c_str(), &internet->sin_addr) == 1;
}

Endpoint parse(std::string_view address) {
  Endpoint endpoint;
  if ((address.starts_with(unix_scheme) &&
       parse_unix(address.substr(unix_scheme.size()), endpoint)) ||
      (address.starts_with(tcp_scheme) && parse_tcp(address.substr(tcp_scheme.size()), endpoint))) {
    return endpoint;
  }
  throw Error(Fault::invalid_argument,
              text("'{}' is not an address; write tcp://IPV4:PORT or ipc://@NAME", address));
}

Fd open_socket(const Endpoint& endpoint) {
  const int family = endpoint.storage.ss_family;
  Fd socket =
      Fd::checked(::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "open a socket");
  if (family == AF_INET) {
    const int on = 1;  // Accepted sockets inherit this.
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  }
  return socket;
}

}  // namespace

Address fresh_unix_address() { return text("{}roost-{:016x}", unix_scheme, random_id()); }

Address any_loopback_port() { return text("{}127.0.0.1:0", tcp_scheme); }

Fd listen_on(const Address& address) {
  Endpoint endpoint = parse(address);
  Fd socket = open_socket(endpoint);
  if (::bind(socket.get(), endpoint.as<sockaddr>(), endpoint.size) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    throw system_error(text("listen on {}", address));
  }
  return socket;
}

Address bound_address(const Fd& socket) {
  Endpoint endpoint;
  if (::getsockname(socket.get(), endpoint.as<sockaddr>(), &endpoint.size) != 0) {
    throw system_error("read a socket's address");
  }
  if (endpoint.storage.ss_family == AF_UNIX) {
    const std::string_view name(&endpoint.as<sockaddr_un>()->sun_path[1],
                                endpoint.size - unix_name_offset);
    return text("{}{}", unix_scheme, name);
  }
  const auto* internet = endpoint.as<sockaddr_in>();
  std::array<char, INET_ADDRSTRLEN> host{};
  ::inet_ntop(AF_INET, &internet->sin_addr, host.data(), host.size());
  return text("{}{}:{}", tcp_scheme, std::string_view(host.data()), ntohs(internet->sin_port));
}

Fd accept_from(const Fd& listener) {
  Fd socket(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket && errno != EAGAIN && errno != ECONNABORTED) {
    throw system_error("accept a connection");
  }
  return socket;
}

Fd begin_connect(const Address& address) {
  Endpoint endpoint = parse(address);
  Fd socket = open_socket(endpoint);
  if (::connect(socket.get(), endpoint.as<sockaddr>(), endpoint.size) != 0 &&
      errno != EINPROGRESS) {
    throw system_error(text("connect to {}", address));
  }
  return socket;
}

}  // namespace roost::net
