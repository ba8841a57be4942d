#pragma once

// The codec for Roost's own messages. Any aggregate is encoded as its fields in order. Changing a
// message therefore changes the protocol, and `protocol_version` must then be raised.

#include <boost/pfr/core.hpp>

#include "base/error.hpp"
#include "roost/codec.hpp"

namespace roost::codec {

template <typename T>
concept PlainAggregate = std::is_aggregate_v<T> && !ListsFields<T>;

template <PlainAggregate T>
struct Fields<T> {
  static auto of(T& value) { return boost::pfr::structure_tie(value); }
};

}  // namespace roost::codec

namespace roost::net {

constexpr std::uint32_t protocol_version = 8;

using codec::decode;
using codec::encode;

}  // namespace roost::net
