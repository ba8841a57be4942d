#pragma once

#include <string>
#include <utility>
#include <vector>

namespace roost::net {

// An address has one of three forms: `tcp://HOST:PORT`, with an IPv6 host in brackets;
// `ipc://PATH`; or `ipc://@NAME`, a unix socket in the abstract namespace, which leaves no file
// behind.
using Address = std::string;

Address fresh_unix_address();
Address any_loopback_port();

// Throws unless the address has one of the three forms.
void check_address(const Address& address);
// Returns the addresses with numeric hosts, which the functions in socket.hpp need. The host `*`
// stands for every interface. It may block on a name server.
std::vector<Address> resolve(const Address& address);
// Returns `address`, with the port of `bound` if its own port is 0.
Address with_port_of(const Address& address, const Address& bound);
// Returns the name and numeric address of each interface that is up, other than link-local ones.
std::vector<std::pair<std::string, std::string>> interfaces();
// Removes the file of a unix socket, if it has one.
void remove_file_of(const Address& address);

}  // namespace roost::net
