#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/error.hpp"
#include "base/fd.hpp"

namespace roost::net {

// `tcp://HOST:PORT`, with an IPv6 host in brackets; `ipc://PATH`; or `ipc://@NAME`, a unix socket
// in the abstract namespace, which leaves no file behind.
using Address = std::string;

Address fresh_unix_address();
Address any_loopback_port();

// Throws unless it has one of those forms.
void check_address(const Address& address);
// The addresses with numeric hosts, which the functions below need. It may block on a name server.
// The host `*` is every interface.
std::vector<Address> resolve(const Address& address);
// The same, with the port of `bound` if it has port 0.
Address with_port_of(const Address& address, const Address& bound);
// The name and each numeric address of the interfaces that are up, other than link-local ones.
std::vector<std::pair<std::string, std::string>> interfaces();

// All of these sockets are non-blocking and closed on exec.
Fd listen_on(const Address& address);
Address bound_address(const Fd& socket);
// Removes the file of a unix socket, if it has one.
void remove_file_of(const Address& address);
// Empty if nobody is waiting.
Fd accept_from(const Fd& listener);
// The socket turns writable once the attempt has ended, and a failure shows in its first read.
Fd begin_connect(const Address& address, Duration delivery_timeout = {});
// From errno.
Error connection_error(std::string_view action);
std::pair<Fd, Fd> socket_pair();

// sendmsg and recvmsg with a few descriptors, which only unix sockets can carry. An empty one
// stands for those that the receiver had no room for.
ssize_t send_with(const Fd& socket, std::span<iovec> pieces, std::span<const int> descriptors);
ssize_t receive_with(const Fd& socket, std::span<std::byte> buffer, std::vector<Fd>& descriptors);

}  // namespace roost::net
