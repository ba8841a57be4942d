#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/error.hpp"
#include "base/fd.hpp"
#include "net/address.hpp"

namespace roost::net {

// All of these sockets are non-blocking and closed on exec.
Fd listen_on(const Address& address);
Address bound_address(const Fd& socket);
bool is_unix(const Fd& socket);
// Returns the kernel's estimate for a TCP socket, and 0 for any other.
Duration round_trip_of(const Fd& socket);
// Returns an empty descriptor if no connection is waiting.
Fd accept_from(const Fd& listener);
// The socket turns writable once the attempt has ended, and a failure shows in its first read.
Fd begin_connect(const Address& address, Duration delivery_timeout = {});
// Returns the error for the current `errno`.
Error connection_error(std::string_view action);
std::pair<Fd, Fd> socket_pair();

// These are sendmsg and recvmsg with a few descriptors, which only unix sockets can carry. An empty
// descriptor stands for those that the receiver had no room for.
ssize_t send_with(const Fd& socket, std::span<iovec> pieces, std::span<const int> descriptors);
ssize_t receive_with(const Fd& socket, std::span<std::byte> buffer, std::vector<Fd>& descriptors);

}  // namespace roost::net
