// Exposes as many zero bytes as its second argument says, under the token in its first. It prints
// the handle, and ends when its input does. With ROOST_TEST_GPUS set, they are on a GPU.

#include <sys/mman.h>

#include <iostream>

#include "base/environment.hpp"
#include "base/log.hpp"
#include "device/device.hpp"
#include "net/codec.hpp"
#include "rdma/transfer_engine.hpp"

int main(int count, char** arguments) {
  using namespace roost;
  try {
    ROOST_ASSERT(count == 3);
    const std::size_t size = std::stoul(arguments[2]);
    void* zeros = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    rdma::TransferEngine engine(net::any_loopback_port(), {arguments[1]}, rdma::Paths::usual());
    Bytes memory(nullptr, {static_cast<std::byte*>(zeros), size});
    if (!variable("ROOST_TEST_GPUS").empty()) {
      constexpr std::size_t offset = 1000;  // As within a block of torch's.
      const Bytes on_gpu = device::gpu(0).allocate(offset + size).slice(offset, size);
      device::copy(on_gpu, std::exchange(memory, on_gpu));
    }
    std::cout << net::encode(engine.expose(memory, true)) << std::flush;
    std::cin.get();
    return 0;
  } catch (const std::exception& error) {
    warn(error.what());
    return 1;
  }
}
