#include <sys/mman.h>

#include "device/arithmetic.hpp"
#include "device/device.hpp"

namespace roost::device {
namespace {

class CpuStream final : public Stream {
 public:
  StreamId id() const override { return 0; }
  void follow(StreamId /*other*/) override {}
  void precede(StreamId /*other*/) override {}
  void copy(const Bytes& to, const Bytes& from) override { device::copy(to, from); }
  void add(const Bytes& sum, const Bytes& left, const Bytes& right, std::size_t doubles) override {
    device::add(sum, left, right, doubles);
  }
  void zero(const Bytes& vector) override { device::zero(vector); }
  bool is_idle() override { return true; }
  void finish() override {}
};

class Cpu final : public Device {
 public:
  const DeviceFacts& facts() const override { return facts_; }

  // Touching fresh memory costs several times less in huge pages.
  Bytes allocate(std::size_t size) const override {
    constexpr std::size_t huge_page = std::size_t{2} << 20;
    if (size < 2 * huge_page) return Bytes::allocate(size);
    void* start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw system_error("allocate memory");
    ::madvise(start, size, MADV_HUGEPAGE);
    return {std::shared_ptr<void>(start, [size](void* mapped) { ::munmap(mapped, size); }),
            {static_cast<std::byte*>(start), size}};
  }

  Bytes allocate_pinned(std::size_t size) const override { return allocate(size); }
  std::unique_ptr<Stream> make_stream() const override { return std::make_unique<CpuStream>(); }

 private:
  DeviceFacts facts_{"CPU"};
};

}  // namespace

const Device& cpu() {
  static const Cpu& instance = *new Cpu;  // Threads may use it while the process exits.
  return instance;
}

}  // namespace roost::device
