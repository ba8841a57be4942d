#pragma once

#include <string>

#include "base/fd.hpp"

namespace roost::net {

// `ipc://@NAME`, a unix socket in the abstract namespace, which leaves no file behind; or
// `tcp://IPV4:PORT`.
using Address = std::string;

Address fresh_unix_address();
Address any_loopback_port();

// All of these sockets are non-blocking and closed on exec.
Fd listen_on(const Address& address);
Address bound_address(const Fd& socket);
// Empty if nobody is waiting.
Fd accept_from(const Fd& listener);
// The socket turns writable once the attempt has ended, and a failure shows in its first read.
Fd begin_connect(const Address& address);

}  // namespace roost::net
