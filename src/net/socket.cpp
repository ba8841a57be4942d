#include "net/socket.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <string_view>

#include "base/error.hpp"
#include "base/text.hpp"
#include "net/socket_address.hpp"

namespace roost::net {
namespace {

constexpr std::size_t max_descriptors = 4;
// After a partition, the first keep-alive probe ends a connection that the peer has given up. Many
// probes are allowed, so that it is the layers above that judge a silent peer.
constexpr int seconds_between_probes = 10;
constexpr int max_probes = 80;

struct Control {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(max_descriptors * sizeof(int))> bytes{};
};

void set_option(const Fd& socket, int level, int option, int value) {
  ::setsockopt(socket.get(), level, option, &value, sizeof value);
}

Fd open_socket(const SocketAddress& endpoint) {
  const int family = endpoint.storage.ss_family;
  Fd socket =
      Fd::checked(::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "open a socket");
  // Accepted sockets inherit this.
  if (family != AF_UNIX) set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  return socket;
}

// A killed process leaves its socket's file, and nobody could listen there again.
void remove_if_abandoned(const Address& address, SocketAddress endpoint) {
  struct stat status{};
  if (endpoint.storage.ss_family == AF_UNIX &&
      ::lstat(&endpoint.as<sockaddr_un>()->sun_path[0], &status) == 0 && S_ISSOCK(status.st_mode) &&
      ::connect(open_socket(endpoint).get(), endpoint.as<sockaddr>(), endpoint.size) != 0 &&
      errno == ECONNREFUSED) {
    remove_file_of(address);
  }
}

}  // namespace

Fd listen_on(const Address& address) {
  SocketAddress endpoint = parse_numeric(address);
  remove_if_abandoned(address, endpoint);
  Fd socket = open_socket(endpoint);
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  // Without keep-alive, an accepted socket would stay open forever if its peer's machine vanished.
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
  SocketAddress endpoint;
  if (::getsockname(socket.get(), endpoint.as<sockaddr>(), &endpoint.size) != 0) {
    throw system_error("read a socket's address");
  }
  return name_of(endpoint);
}

bool is_unix(const Fd& socket) {
  int family = 0;
  socklen_t size = sizeof family;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_DOMAIN, &family, &size) == 0 &&
         family == AF_UNIX;
}

Duration round_trip_of(const Fd& socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  ::getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return std::chrono::microseconds(info.tcpi_rtt);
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
  SocketAddress endpoint = parse_numeric(address);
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
