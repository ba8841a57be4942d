#include "net/socket.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstddef>
#include <cstring>
#include <memory>
#include <string_view>

#include "base/error.hpp"
#include "base/random.hpp"
#include "base/text.hpp"

namespace roost::net {
namespace {

constexpr std::string_view unix_scheme = "ipc://";
constexpr std::string_view tcp_scheme = "tcp://";
constexpr std::size_t unix_path_offset = offsetof(sockaddr_un, sun_path);
constexpr std::size_t max_descriptors = 4;
// The first probe after a partition ends a connection that the peer gave up meanwhile. They are
// many, so that it is the layers above that judge a silent peer.
constexpr int seconds_between_probes = 10;
constexpr int max_probes = 80;

struct Endpoint {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  template <typename T>
  T* as() {
    return reinterpret_cast<T*>(&storage);
  }
};

struct Control {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(max_descriptors * sizeof(int))> bytes{};
};

Error malformed(std::string_view address) {
  return {Fault::invalid_argument,
          text("'{}' is not an address; write tcp://HOST:PORT, or ipc://PATH with a path of up to "
               "107 bytes",
               address)};
}

Endpoint parse_unix(std::string_view address) {
  const std::string_view path = address.substr(unix_scheme.size());
  Endpoint endpoint;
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

std::vector<Endpoint> look_up(std::string_view address, int flags) {
  if (address.starts_with(unix_scheme)) return {parse_unix(address)};
  const auto [host, port] = host_and_port(address);
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int failure = ::getaddrinfo(host.c_str(), port.c_str(), &hints, &found); failure != 0) {
    throw Error(Fault::system, text("cannot look up {}: {}", host, ::gai_strerror(failure)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  std::vector<Endpoint> endpoints;
  for (; found != nullptr; found = found->ai_next) {
    endpoints.push_back({.size = found->ai_addrlen});
    std::memcpy(&endpoints.back().storage, found->ai_addr, found->ai_addrlen);
  }
  return endpoints;
}

Endpoint parse(std::string_view address) { return look_up(address, AI_NUMERICHOST).front(); }

Address name_of(Endpoint endpoint) {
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

void set_option(const Fd& socket, int level, int option, int value) {
  ::setsockopt(socket.get(), level, option, &value, sizeof value);
}

Fd open_socket(const Endpoint& endpoint) {
  const int family = endpoint.storage.ss_family;
  Fd socket =
      Fd::checked(::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "open a socket");
  if (family != AF_UNIX) set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);  // Accepted ones too.
  return socket;
}

// A killed process leaves its socket's file, and nobody could listen there again.
void remove_if_abandoned(const Address& address, Endpoint endpoint) {
  struct stat status{};
  if (endpoint.storage.ss_family == AF_UNIX &&
      ::lstat(&endpoint.as<sockaddr_un>()->sun_path[0], &status) == 0 && S_ISSOCK(status.st_mode) &&
      ::connect(open_socket(endpoint).get(), endpoint.as<sockaddr>(), endpoint.size) != 0 &&
      errno == ECONNREFUSED) {
    remove_file_of(address);
  }
}

}  // namespace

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
  for (const Endpoint& endpoint : look_up(address, 0)) addresses.push_back(name_of(endpoint));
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
    Endpoint endpoint;
    endpoint.size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::memcpy(&endpoint.storage, entry->ifa_addr, endpoint.size);
    std::string host = host_and_port(name_of(endpoint)).first;
    if (!host.starts_with("fe80:")) found.emplace_back(entry->ifa_name, std::move(host));
  }
  return found;
}

Fd listen_on(const Address& address) {
  Endpoint endpoint = parse(address);
  remove_if_abandoned(address, endpoint);
  Fd socket = open_socket(endpoint);
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  // For the accepted ones, which would stay open for ever after their peer's machine has vanished.
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, seconds_between_probes);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, seconds_between_probes);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, max_probes);
  if (endpoint.storage.ss_family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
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
  return name_of(endpoint);
}

void remove_file_of(const Address& address) {
  if (address.starts_with(unix_scheme) && address[unix_scheme.size()] != '@') {
    ::unlink(&address[unix_scheme.size()]);
  }
}

Fd accept_from(const Fd& listener) {
  Fd socket(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket && errno != EAGAIN && errno != ECONNABORTED) {
    throw system_error("accept a connection");
  }
  return socket;
}

Error connection_error(std::string_view action) {
  const Fault kind =
      errno == ECONNREFUSED || errno == ENOENT ? Fault::refused : Fault::disconnected;
  return {kind, system_error(action).what()};
}

Fd begin_connect(const Address& address, Duration delivery_timeout) {
  Endpoint endpoint = parse(address);
  Fd socket = open_socket(endpoint);
  if (delivery_timeout > Duration()) {
    set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, poll_timeout(delivery_timeout));
  }
  if (::connect(socket.get(), endpoint.as<sockaddr>(), endpoint.size) != 0 &&
      errno != EINPROGRESS) {
    throw connection_error(text("connect to {}", address));
  }
  return socket;
}

std::pair<Fd, Fd> socket_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw system_error("create a socket pair");
  }
  return {Fd(ends[0]), Fd(ends[1])};
}

ssize_t send_with(const Fd& socket, std::span<iovec> pieces, std::span<const int> descriptors) {
  ROOST_ASSERT(descriptors.size() <= max_descriptors);
  Control control;
  msghdr message{.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
  if (!descriptors.empty()) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
    auto* header = reinterpret_cast<cmsghdr*>(control.bytes.data());
    header->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), descriptors.data(), descriptors.size_bytes());
  }
  return ::sendmsg(socket.get(), &message, MSG_NOSIGNAL);
}

ssize_t receive_with(const Fd& socket, std::span<std::byte> buffer, std::vector<Fd>& descriptors) {
  Control control;
  iovec piece{buffer.data(), buffer.size()};
  msghdr message{.msg_iov = &piece,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes.data(),
                 .msg_controllen = control.bytes.size()};
  const ssize_t count = ::recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC);
  if (count < 0) return count;
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message); header && header->cmsg_type == SCM_RIGHTS) {
    std::array<int, max_descriptors> numbers{};
    const std::size_t size = header->cmsg_len - CMSG_LEN(0);
    std::memcpy(numbers.data(), CMSG_DATA(header), size);
    for (const int number : std::span(numbers).first(size / sizeof(int))) {
      descriptors.emplace_back(number);
    }
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0) descriptors.emplace_back();
  return count;
}

}  // namespace roost::net
