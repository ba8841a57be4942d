#include "net/address.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <cstddef>
#include <cstring>
#include <memory>

#include "base/error.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "net/socket_address.hpp"

namespace roost::net {
namespace {

constexpr std::string_view unix_scheme = "ipc://";
constexpr std::string_view tcp_scheme = "tcp://";
constexpr std::size_t unix_path_offset = offsetof(sockaddr_un, sun_path);

Error malformed(std::string_view address) {
  return {Fault::invalid_argument,
          text("'{}' is not an address; write tcp://HOST:PORT, or ipc://PATH with a path of up to "
               "107 bytes",
               address)};
}

SocketAddress parse_unix(std::string_view address) {
  const std::string_view path = address.substr(unix_scheme.size());
  SocketAddress endpoint;
  auto* local = endpoint.as<sockaddr_un>();
  if (path.empty() || path == "@" || path.size() >= sizeof local->sun_path) {
    throw malformed(address);
  }
  local->sun_family = AF_UNIX;
  path.copy(&local->sun_path[0], path.size());
  if (path.front() == '@') local->sun_path[0] = '\0';
  endpoint.size = static_cast<socklen_t>(unix_path_offset + path.size());
  return endpoint;
}

std::pair<std::string, std::string> host_and_port(std::string_view address) {
  const std::size_t colon = address.rfind(':');
  if (!address.starts_with(tcp_scheme) || colon <= tcp_scheme.size()) throw malformed(address);
  std::string_view host = address.substr(tcp_scheme.size(), colon - tcp_scheme.size());
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  std::uint16_t port = 0;
  const char* end = address.data() + address.size();
  const auto parsed = std::from_chars(address.data() + colon + 1, end, port);
  if (parsed.ec != std::errc() || parsed.ptr != end) throw malformed(address);
  return {std::string(host), std::to_string(port)};
}

std::vector<SocketAddress> look_up(std::string_view address, int flags) {
  if (address.starts_with(unix_scheme)) return {parse_unix(address)};
  const auto [host, port] = host_and_port(address);
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int failure = ::getaddrinfo(host.c_str(), port.c_str(), &hints, &found); failure != 0) {
    throw Error(Fault::system, text("cannot look up {}: {}", host, ::gai_strerror(failure)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  std::vector<SocketAddress> endpoints;
  for (; found != nullptr; found = found->ai_next) {
    endpoints.push_back({.size = found->ai_addrlen});
    std::memcpy(&endpoints.back().storage, found->ai_addr, found->ai_addrlen);
  }
  return endpoints;
}

}  // namespace

SocketAddress parse_numeric(std::string_view address) {
  return look_up(address, AI_NUMERICHOST).front();
}

Address name_of(SocketAddress endpoint) {
  if (endpoint.storage.ss_family == AF_UNIX) {
    std::string path(&endpoint.as<sockaddr_un>()->sun_path[0], endpoint.size - unix_path_offset);
    if (path.starts_with('\0')) path.front() = '@';
    return text("{}{}", unix_scheme, path.substr(0, path.find('\0')));
  }
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  ::getnameinfo(endpoint.as<sockaddr>(), endpoint.size, host.data(), host.size(), port.data(),
                port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  std::string name = host.data();
  // An IPv6 socket shows its IPv4 connections in this form.
  if (name.starts_with("::ffff:") && name.find('.') != std::string::npos) name.erase(0, 7);
  if (name.find(':') != std::string::npos) name = text("[{}]", name);
  return text("{}{}:{}", tcp_scheme, name, std::string_view(port.data()));
}

Address fresh_unix_address() { return text("{}@roost-{:016x}", unix_scheme, random_id()); }

Address any_loopback_port() { return text("{}127.0.0.1:0", tcp_scheme); }

void check_address(const Address& address) {
  if (address.starts_with(unix_scheme)) {
    parse_unix(address);
  } else {
    host_and_port(address);
  }
}

std::vector<Address> resolve(const Address& address) {
  if (address.starts_with("tcp://*:")) {
    const std::string port = host_and_port(address).second;
    return {"tcp://[::]:" + port, "tcp://0.0.0.0:" + port};
  }
  std::vector<Address> addresses;
  for (const SocketAddress& endpoint : look_up(address, 0)) addresses.push_back(name_of(endpoint));
  return addresses;
}

Address with_port_of(const Address& address, const Address& bound) {
  if (!address.starts_with(tcp_scheme) || !bound.starts_with(tcp_scheme) ||
      host_and_port(address).second != "0")
    return address;
  return address.substr(0, address.rfind(':') + 1) + host_and_port(bound).second;
}

std::vector<std::pair<std::string, std::string>> interfaces() {
  ifaddrs* entry = nullptr;
  if (::getifaddrs(&entry) != 0) throw system_error("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(entry, ::freeifaddrs);
  std::vector<std::pair<std::string, std::string>> found;
  for (; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr == nullptr ? AF_UNSPEC : entry->ifa_addr->sa_family;
    if ((family != AF_INET && family != AF_INET6) || (entry->ifa_flags & IFF_UP) == 0) continue;
    SocketAddress endpoint;
    endpoint.size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::memcpy(&endpoint.storage, entry->ifa_addr, endpoint.size);
    std::string host = host_and_port(name_of(endpoint)).first;
    if (!host.starts_with("fe80:")) found.emplace_back(entry->ifa_name, std::move(host));
  }
  return found;
}

void remove_file_of(const Address& address) {
  if (address.starts_with(unix_scheme) && address[unix_scheme.size()] != '@') {
    ::unlink(&address[unix_scheme.size()]);
  }
}

}  // namespace roost::net
