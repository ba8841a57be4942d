#include "base/hash.hpp"

#include <boost/hash2/sha2.hpp>
#include <boost/hash2/xxhash.hpp>

namespace roost {

std::string hmac_sha256(std::string_view key, std::string_view message) {
  boost::hash2::hmac_sha2_256 hmac(reinterpret_cast<const unsigned char*>(key.data()), key.size());
  hmac.update(message.data(), message.size());
  const auto digest = hmac.result();
  return {digest.begin(), digest.end()};
}

std::uint64_t hash_of(std::initializer_list<std::uint64_t> words) {
  boost::hash2::xxhash_64 hash;
  hash.update(words.begin(), words.size() * sizeof(std::uint64_t));
  return hash.result();
}

std::uint64_t checksum(std::string_view data) {
  boost::hash2::xxhash_64 hash;
  hash.update(data.data(), data.size());
  return hash.result();
}

}  // namespace roost
