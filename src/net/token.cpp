#include "net/token.hpp"

#include "base/random.hpp"

namespace roost::net {

Token Token::generate() { return {random_bytes(32)}; }

}  // namespace roost::net
