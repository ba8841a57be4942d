#include "host/channel.hpp"

#include <sys/socket.h>

#include <array>
#include <cerrno>

namespace roost::host {
namespace {

constexpr std::size_t max_message_size = std::size_t{64} << 10;

}  // namespace

std::pair<Channel, Channel> Channel::pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw system_error("create a socket pair");
  }
  return {Channel(Fd(ends[0])), Channel(Fd(ends[1]))};
}

void Channel::check_size(std::size_t encoded_size) {
  if (encoded_size > max_message_size) {
    throw Error(Fault::limit, "a proc's command is longer than 64 KiB");
  }
}

void Channel::send_bytes(std::string_view bytes) const {
  check_size(bytes.size());
  while (::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) < 0 && errno == EINTR) {
  }
}

std::string Channel::receive_bytes() const {
  std::string bytes(max_message_size, '\0');
  ssize_t size = -1;
  do {
    size = ::recv(socket_.get(), bytes.data(), bytes.size(), 0);
  } while (size < 0 && errno == EINTR);
  bytes.resize(size < 0 ? 0 : static_cast<std::size_t>(size));
  return bytes;
}

}  // namespace roost::host
