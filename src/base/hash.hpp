#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

namespace roost {

std::string hmac_sha256(std::string_view key, std::string_view message);

// These two are not cryptographic, and give the same result on every machine.
std::uint64_t hash_of(std::initializer_list<std::uint64_t> words);
std::uint64_t checksum(std::string_view data);

}  // namespace roost
