// Exposes as many zero bytes as its second argument says, under the token in its first. It prints
// the handle, and ends when its input does.

#include <sys/mman.h>

#include <iostream>

#include "base/log.hpp"
#include "net/codec.hpp"
#include "rdma/station.hpp"

int main(int count, char** arguments) {
  using namespace roost;
  try {
    ROOST_ASSERT(count == 3);
    const std::size_t size = std::stoul(arguments[2]);
    void* zeros = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    rdma::Station station(net::any_loopback_port(), {arguments[1]}, rdma::Paths::usual());
    const Bytes memory(nullptr, {static_cast<std::byte*>(zeros), size});
    std::cout << net::encode(station.expose(memory, true)) << std::flush;
    std::cin.get();
    return 0;
  } catch (const std::exception& error) {
    warn(error.what());
    return 1;
  }
}
