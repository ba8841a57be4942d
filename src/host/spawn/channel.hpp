#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/fd.hpp"
#include "net/codec.hpp"

namespace roost::host {

// A socket pair between a process and a child that it starts, for a few small messages. Nobody
// else can connect to it, so this is how the token reaches a child.
class Channel {
 public:
  explicit Channel(Fd socket) : socket_(std::move(socket)) {}
  static std::pair<Channel, Channel> pair();

  static void check_size(std::size_t encoded_size);

  const Fd& socket() const { return socket_; }

  // Throws if the descriptors cannot be sent. If the peer is gone, only receive() shows that.
  template <typename Message>
  void send(const Message& message, const std::vector<Fd>& descriptors = {}) const {
    send_bytes(net::encode(message), descriptors);
  }

  // Blocks until a message arrives. Returns null once the other end is closed.
  template <typename Message>
  std::optional<Message> receive(std::vector<Fd>* descriptors = nullptr) const {
    const std::string bytes = receive_bytes(descriptors);
    if (bytes.empty()) return std::nullopt;
    return net::decode<Message>(bytes);
  }

 private:
  void send_bytes(std::string bytes, const std::vector<Fd>& descriptors) const;
  std::string receive_bytes(std::vector<Fd>* descriptors) const;

  Fd socket_;
};

}  // namespace roost::host
