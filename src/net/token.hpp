#pragma once

#include <string>
#include <vector>

namespace roost::net {

// The secret that all processes of one job share. It never crosses a link.
struct Token {
  std::string secret;
  std::vector<std::string> also_admitted;  // Further secrets that an acceptor takes from a dialer.
  static Token generate();
};

}  // namespace roost::net
