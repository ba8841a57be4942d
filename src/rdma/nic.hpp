#pragma once

// A network card that moves memory by itself. Only the files verbs* know libibverbs.

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "rdma/handle.hpp"

namespace roost::rdma {

struct QueueAddress {
  std::uint32_t number = 0;
  std::uint32_t first_packet = 0;
  std::uint16_t lid = 0;
  std::uint64_t subnet = 0;  // With the next, the GID.
  std::uint64_t interface = 0;
  std::uint8_t mtu = 0;
  std::uint8_t reads_served = 0;
  bool needs_gid = false;  // In each packet.
};

// Keeps memory alive and reachable. Once it is gone, no card touches that memory any more.
struct Registration {
  RemoteMemory remote;
  std::uint32_t local_key = 0;
  Bytes memory;
  bool writable = false;
};

// One end of a reliable connection. For one thread at a time.
class QueuePair {
 public:
  QueuePair() = default;
  QueuePair(const QueuePair&) = delete;
  QueuePair& operator=(const QueuePair&) = delete;
  virtual ~QueuePair() = default;

  virtual QueueAddress address() const = 0;
  virtual void connect(const QueueAddress& other) = 0;
  // Blocks, and calls `check` now and then, which may throw. An empty transfer tests the way. The
  // fault is `limit` if the local memory cannot be registered, and then nothing has happened. After
  // any other the queue pair is of no use, and has stopped touching the memory.
  virtual void run(std::span<const Transfer> transfers, const std::function<void()>& check) = 0;
};

// One port of a card. Any thread.
class Nic {
 public:
  Nic() = default;
  Nic(const Nic&) = delete;
  Nic& operator=(const Nic&) = delete;
  virtual ~Nic() = default;

  // As DEVICE:PORT:GID.
  virtual std::string name() const = 0;
  // For others to reach. Transfers to and from this memory use the registration too.
  virtual std::shared_ptr<const Registration> expose(const Bytes& memory, bool writable) = 0;
  virtual std::unique_ptr<QueuePair> make_queue_pair() = 0;
};

// `choice` is `[DEVICE[:PORT[:GID]]]`. Of several, it is the nearest to the PCI address `near`. A
// process opens each once. Throws the reason why there is none, with its remedy.
std::shared_ptr<Nic> open_nic(const std::string& choice, const std::string& near = {});

}  // namespace roost::rdma
