// A GPU of either vendor.

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "base/text.hpp"
#include "device/driver.hpp"
#include "device/kernels.hpp"

namespace roost::device {
namespace {

using namespace api;

constexpr std::size_t max_blocks = std::size_t{1} << 16;

class Gpu final : public Device {
 public:
  explicit Gpu(int ordinal) : ordinal_(ordinal) {}

  const DeviceFacts& facts() const override {
    return survey().gpus.at(static_cast<std::size_t>(ordinal_));
  }

  Bytes allocate(std::size_t size) const override {
    if (size == 0) return Bytes::at(ordinal_, nullptr, {});
    const OnGpu here(ordinal_);
    void* start = nullptr;
    check(driver_.allocate(&start, size), text("allocate {} bytes", size));
    return Bytes::at(ordinal_, own(start, driver_.free), {static_cast<std::byte*>(start), size});
  }

  Bytes allocate_pinned(std::size_t size) const override {
    const OnGpu here(ordinal_);
    void* start = nullptr;
    check(driver_.allocate_pinned(&start, size, for_every_gpu),
          text("pin {} bytes of the host's memory", size));
    return {own(start, driver_.free_pinned), {static_cast<std::byte*>(start), size}};
  }

  std::unique_ptr<Stream> make_stream() const override;

  std::optional<IpcHandle> share(const Bytes& memory) const override {
    const OnGpu here(ordinal_);
    void* start = nullptr;
    std::size_t size = 0;
    IpcName name{};
    if (!driver_.succeeded(driver_.allocation_of(&start, &size, memory.data())) ||
        !driver_.succeeded(driver_.share(&name, start))) {
      return std::nullopt;
    }
    return IpcHandle{{name.bytes.begin(), name.bytes.end()},
                     static_cast<std::uint64_t>(memory.data() - static_cast<std::byte*>(start)),
                     memory.size()};
  }

  std::optional<Bytes> map(const IpcHandle& handle) const override {
    const OnGpu here(ordinal_);
    IpcName name{};
    if (handle.allocation.size() != name.bytes.size()) return std::nullopt;
    std::ranges::copy(handle.allocation, name.bytes.begin());
    void* start = nullptr;
    if (!driver_.succeeded(driver_.map(&start, name, with_peer_access))) return std::nullopt;
    return Bytes::at(ordinal_, own(start, driver_.unmap),
                     {static_cast<std::byte*>(start) + handle.offset, handle.size});
  }

  std::optional<DmaBuf> dma_buf(const Bytes& memory) const override {
    const OnGpu here(ordinal_);
    return driver_.dma_buf(memory);
  }

  int ordinal() const { return ordinal_; }

  void check(int status, std::string_view action) const {
    if (status != success) driver_.check(status, text("{} on GPU {}", action, ordinal_));
  }

  std::shared_ptr<void> own(void* resource, int (*release)(void*)) const {
    return {resource, [this, release](void* owned) {
              try {
                const OnGpu here(ordinal_);
                driver_.succeeded(release(owned));
              } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it went with the GPU.
              }
            }};
  }

  struct Kernels {
    Handle add = nullptr;
    Handle add_doubles = nullptr;
  };

  // On a thread that has this GPU.
  Kernels kernels() const {
    const std::scoped_lock lock(mutex_);
    if (kernels_.add_doubles == nullptr) {
      Handle module = nullptr;
      check(driver_.load_module(&module, driver_.add_kernel().c_str()), "load a kernel");
      check(driver_.find_kernel(&kernels_.add, module, add_kernel_name), "load a kernel");
      check(driver_.find_kernel(&kernels_.add_doubles, module, add_doubles_kernel_name),
            "load a kernel");
    }
    return kernels_;
  }

 private:
  const Driver& driver_ = Driver::get();
  int ordinal_;
  mutable std::mutex mutex_;
  mutable Kernels kernels_;
};

class GpuStream final : public Stream {
 public:
  explicit GpuStream(const Gpu& gpu) : gpu_(gpu) {
    const OnGpu here(gpu.ordinal());
    Handle made = nullptr;
    gpu.check(driver_.make_stream(&made, apart_from_default_stream), "make a stream");
    stream_ = gpu.own(made, driver_.end_stream);
    gpu.check(driver_.make_event(&made, without_timing), "make an event");
    event_ = gpu.own(made, driver_.end_event);
  }

  StreamId id() const override { return reinterpret_cast<StreamId>(stream_.get()); }

  void follow(StreamId other) override { order(other, id()); }
  void precede(StreamId other) override { order(id(), other); }

  void copy(const Bytes& to, const Bytes& from) override {
    ROOST_ASSERT(to.size() == from.size() && (to.gpu() || from.gpu()));
    if (to.empty()) return;
    const OnGpu here(gpu_.ordinal());
    auto* const onto_gpu = from.gpu() ? driver_.copy_within : driver_.copy_in;
    auto* const function = to.gpu() ? onto_gpu : driver_.copy_out;
    gpu_.check(function(to.data(), from.data(), to.size(), stream_.get()), "copy");
  }

  void add(const Bytes& sum, const Bytes& left, const Bytes& right, std::size_t doubles) override {
    ROOST_ASSERT(sum.size() == left.size() && sum.size() == right.size());
    const OnGpu here(gpu_.ordinal());
    const Gpu::Kernels kernels = gpu_.kernels();
    const std::size_t split = sum.size() - (doubles * sizeof(double));
    launch(kernels.add, {sum.data(), left.data(), right.data()}, split / sizeof(float));
    launch(kernels.add_doubles, {sum.data() + split, left.data() + split, right.data() + split},
           doubles);
  }

  void zero(const Bytes& vector) override {
    if (vector.empty()) return;
    const OnGpu here(gpu_.ordinal());
    gpu_.check(driver_.fill(vector.data(), 0, vector.size(), stream_.get()), "clear memory");
  }

  bool is_idle() override {
    const OnGpu here(gpu_.ordinal());
    const int status = driver_.query_stream(stream_.get());
    if (status != not_ready) gpu_.check(status, "finish work");
    return driver_.succeeded(status);
  }

  void finish() override {
    const OnGpu here(gpu_.ordinal());
    gpu_.check(driver_.finish_stream(stream_.get()), "finish work");
  }

 private:
  // A wait is for the event as it is now, so one event serves for all.
  void order(StreamId first, StreamId second) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto handle_of = [](StreamId stream) { return reinterpret_cast<Handle>(stream); };
    const OnGpu here(gpu_.ordinal());
    gpu_.check(driver_.record_event(event_.get(), handle_of(first)), "follow a stream");
    gpu_.check(driver_.await_event(handle_of(second), event_.get(), 0), "follow a stream");
  }

  void launch(Handle kernel, std::array<void*, 3> vectors, std::uint64_t count) {
    if (count == 0) return;
    std::array<void*, 4> arguments{static_cast<void*>(vectors.data()),
                                   static_cast<void*>(&vectors[1]), static_cast<void*>(&vectors[2]),
                                   &count};
    const auto blocks = static_cast<unsigned>(
        std::min(max_blocks, (count + threads_in_block - 1) / threads_in_block));
    gpu_.check(driver_.launch(kernel, blocks, 1, 1, threads_in_block, 1, 1, 0, stream_.get(),
                              arguments.data(), nullptr),
               "add");
  }

  const Driver& driver_ = Driver::get();
  const Gpu& gpu_;
  std::shared_ptr<void> stream_;
  std::shared_ptr<void> event_;
};

std::unique_ptr<Stream> Gpu::make_stream() const { return std::make_unique<GpuStream>(*this); }

}  // namespace

const Device& gpu(int ordinal) {
  static std::mutex mutex;
  static auto& gpus = *new std::map<int, Gpu>;  // Memory may be freed as the process exits.
  Driver::get();
  if (const std::size_t count = survey().gpus.size();
      std::cmp_greater_equal(ordinal, count) || ordinal < 0) {
    throw Error(Fault::gpu, text("there is no GPU {}, as this process sees {}", ordinal, count));
  }
  const std::scoped_lock lock(mutex);
  return gpus.try_emplace(ordinal, ordinal).first->second;
}

}  // namespace roost::device
