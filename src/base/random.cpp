#include "base/random.hpp"

#include <unistd.h>

#include "base/error.hpp"

namespace roost {
namespace {

void fill(void* data, std::size_t size) {
  if (::getentropy(data, size) != 0) throw system_error("get random bytes");
}

}  // namespace

std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  fill(bytes.data(), count);
  return bytes;
}

std::uint64_t random_id() {
  std::uint64_t id = 0;
  while (id == 0) fill(&id, sizeof id);
  return id;
}

}  // namespace roost
