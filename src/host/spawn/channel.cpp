#include "host/spawn/channel.hpp"

#include <sys/socket.h>

#include <array>
#include <cerrno>

#include "net/socket.hpp"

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

void Channel::send_bytes(std::string bytes, const std::vector<Fd>& descriptors) const {
  check_size(bytes.size());
  std::vector<int> numbers;
  numbers.reserve(descriptors.size());
  for (const Fd& descriptor : descriptors) numbers.push_back(descriptor.get());
  iovec piece{bytes.data(), bytes.size()};
  while (net::send_with(socket_, {&piece, 1}, numbers) < 0) {
    if (errno == ETOOMANYREFS) throw system_error("pass descriptors to a new process");
    if (errno != EINTR) return;
  }
}

std::string Channel::receive_bytes(std::vector<Fd>* descriptors) const {
  std::string bytes(max_message_size, '\0');
  std::vector<Fd> unwanted;
  ssize_t size = -1;
  do {
    size = net::receive_with(socket_, std::as_writable_bytes(std::span(bytes)),
                             descriptors != nullptr ? *descriptors : unwanted);
  } while (size < 0 && errno == EINTR);
  bytes.resize(size < 0 ? 0 : static_cast<std::size_t>(size));
  return bytes;
}

}  // namespace roost::host
