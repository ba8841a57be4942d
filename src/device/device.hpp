#pragma once

// The CPU and the GPUs of both vendors, behind one interface. What a GPU reports is a Fault::gpu.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/bytes.hpp"

namespace roost::device {

// As the vendor names a stream, and so does torch. 0 is a GPU's default one.
using StreamId = std::uintptr_t;

// Work that is done in order: at once on the CPU, and some time later on a GPU. Its memory must
// live until then. For one thread at a time.
class Stream {
 public:
  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  // Any thread.
  virtual StreamId id() const = 0;
  // What comes next waits for all that the other stream has been given by now.
  virtual void follow(StreamId other) = 0;
  // What the other stream is given next waits for all that this one has been given by now.
  virtual void precede(StreamId other) = 0;

  // One side may be the host's memory, if that is pinned.
  virtual void copy(const Bytes& to, const Bytes& from) = 0;
  // With the same bits on every device, NaNs apart. See arithmetic.hpp.
  virtual void add(const Bytes& sum, const Bytes& left, const Bytes& right,
                   std::size_t doubles) = 0;
  virtual void zero(const Bytes& vector) = 0;

  virtual bool is_idle() = 0;
  virtual void finish() = 0;
};

// Lets another process of the host map an allocation on a GPU, and says where a range lies in it.
struct IpcHandle {
  std::string allocation;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

// A range of a GPU's memory, as a network card can register it.
struct DmaBuf {
  Fd file;
  std::uint64_t offset = 0;  // Of the range's first byte in the file.
};

struct DeviceFacts {
  std::string name;
  std::string identity;  // Differs between any two GPUs.
  std::string bus;       // Its PCI address, as sysfs writes it.
  std::uint64_t memory = 0;
};

// Any thread.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual const DeviceFacts& facts() const = 0;
  virtual Bytes allocate(std::size_t size) const = 0;
  // In the host's memory, where this device's streams can copy to and from it.
  virtual Bytes allocate_pinned(std::size_t size) const = 0;
  virtual std::unique_ptr<Stream> make_stream() const = 0;

  // Each is null if the device, or this kind of memory, does not allow it.
  virtual std::optional<IpcHandle> share(const Bytes& /*memory*/) const { return std::nullopt; }
  virtual std::optional<Bytes> map(const IpcHandle& /*handle*/) const { return std::nullopt; }
  virtual std::optional<DmaBuf> dma_buf(const Bytes& /*memory*/) const { return std::nullopt; }
};

const Device& cpu();
// Among the visible ones, as torch counts them.
const Device& gpu(int ordinal);

inline const Device& at(std::optional<int> ordinal) { return ordinal ? gpu(*ordinal) : cpu(); }

// Between any two memories, by way of pinned staging where it must be. It blocks, and follows no
// stream. Any thread.
void copy(const Bytes& to, const Bytes& from);
// The bytes themselves, or a copy of them.
Bytes on_host(const Bytes& bytes);

}  // namespace roost::device
