// Gives a torch for the CPU the device "cuda", on the GPUs of the double. Its tensors are out of
// the host's reach, and copies between them are made later, in the current stream. Any other
// operator fetches its inputs, runs on the CPU, and puts the results back.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "control.hpp"
#include "device/driver_api.hpp"

using namespace roost::device::api;

extern "C" {
// NOLINTBEGIN(bugprone-macro-parentheses)
#define ROOST_DECLARE_CUDA(entry, cuda, hip, parameters) int cuda parameters;
#define ROOST_DECLARE(name, parameters) int name parameters;
// NOLINTEND(bugprone-macro-parentheses)
ROOST_DRIVER_FUNCTIONS(ROOST_DECLARE_CUDA)
ROOST_CUDA_FUNCTIONS(ROOST_DECLARE)

// For the package beside this file too.
int* backend_device() {
  thread_local int device = 0;
  return &device;
}

Handle* backend_stream() {
  thread_local Handle stream = nullptr;
  return &stream;
}
}

namespace {

void check(int status) {
  const char* words = nullptr;
  cuGetErrorString(status, &words);
  TORCH_CHECK(status == 0, "CUDA error: ", words);
}

class Context {
 public:
  explicit Context(int device) {
    Handle context = nullptr;
    check(cuDevicePrimaryCtxRetain(&context, device));
    cuCtxPushCurrent_v2(context);
  }
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context() { cuCtxPopCurrent_v2(nullptr); }
};

int index_of(c10::Device device) { return device.has_index() ? device.index() : *backend_device(); }
c10::Device gpu(int index) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)}; }

// Like torch's own, it uses memory again at once, which is right within one stream.
class Cache final : public c10::Allocator {
 public:
  static Cache& get() {
    static Cache& instance = *new Cache;
    return instance;
  }

  c10::DataPtr allocate(std::size_t size) override {
    const Key key{*backend_device(), *backend_stream(), std::bit_ceil(size)};
    if (size == 0) return {nullptr, gpu(*backend_device())};
    const std::scoped_lock lock(mutex_);
    void* start = nullptr;
    if (const auto idle = idle_.extract(key)) {
      start = idle.mapped();
    } else {
      const Context context(*backend_device());
      check(cuMemAlloc_v2(&start, std::get<2>(key)));
      keys_[start] = key;
    }
    used_ += std::get<2>(key);
    most_used_ = std::max(most_used_, used_);
    return {start, start, &give_back, gpu(*backend_device())};
  }

  void copy_data(void* /*to*/, const void* /*from*/, std::size_t /*size*/) const override {
    TORCH_CHECK(false, "the double has no lazy copies");
  }

  // Once it is freed, it is used again only after that stream's work so far.
  void record_stream(void* start, Handle stream) {
    const std::scoped_lock lock(mutex_);
    if (keys_.contains(start) && std::get<1>(keys_[start]) != stream) readers_[start] = stream;
  }

  std::size_t most_used(bool from_now) {
    const std::scoped_lock lock(mutex_);
    return most_used_ = from_now ? used_ : most_used_;
  }

 private:
  using Key = std::tuple<int, Handle, std::size_t>;

  static void give_back(void* start) {
    const std::scoped_lock lock(get().mutex_);
    const Key& key = get().keys_.at(start);
    if (const auto reader = get().readers_.extract(start)) {
      const Context context(std::get<0>(key));
      double_enqueue(reader.mapped(), &give_back, start);
      return;
    }
    get().used_ -= std::get<2>(key);
    get().idle_.emplace(key, start);
  }

  std::mutex mutex_;
  std::map<void*, Key> keys_;
  std::multimap<Key, void*> idle_;
  std::map<void*, Handle> readers_;
  std::size_t used_ = 0;
  std::size_t most_used_ = 0;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::Device getDevice() const override { return gpu(*backend_device()); }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    *backend_device() = index_of(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return gpu(std::exchange(*backend_device(), index_of(device)));
  }
  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, device,
                       reinterpret_cast<c10::StreamId>(*backend_stream()));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream earlier = getStream(stream.device());
    *backend_stream() = reinterpret_cast<Handle>(stream.id());  // NOLINT(*-no-int-to-ptr)
    return earlier;
  }
  c10::DeviceIndex deviceCount() const noexcept override { return 4; }
  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
};

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &Cache::get(),
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(type));
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &Cache::get(),
                                   c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(type), format);
}

at::Tensor through_back_door(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  return at::from_blob(double_back_door(tensor.data_ptr()), tensor.sizes(), tensor.strides(),
                       tensor.options().device(c10::kCPU));
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool /*non_blocking*/) {
  if (to.numel() == 0) return to;
  const Context context((to.is_cuda() ? to : from).device().index());
  using Pair = std::pair<at::Tensor, at::Tensor>;
  auto* pair = new Pair(through_back_door(to), through_back_door(from));
  const auto work = [](void* given) {
    const std::unique_ptr<Pair> owned(static_cast<Pair*>(given));
    const c10::InferenceMode any_tensor_will_do;
    owned->first.copy_(owned->second);
  };
  if (to.is_cuda() && from.is_cuda()) {
    double_enqueue(*backend_stream(), work, pair);
  } else {
    check(cuStreamSynchronize(*backend_stream()));
    work(pair);
  }
  return to;
}

at::Tensor copy_result(const at::Tensor& from, const at::Tensor& to) {
  at::Tensor target = to;
  if (to.sizes() != from.sizes()) target.set_data(from.to(to.device()));
  return copy(target, from, false);
}

void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack, true);
}

class Hooks final : public at::CUDAHooksInterface {
 public:
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isPinnedPtr(const void* /*address*/) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
};

}  // namespace

// NOLINTBEGIN
extern "C" void backend_record_stream(void* start, Handle stream) {
  Cache::get().record_stream(start, stream);
}
extern "C" std::size_t backend_most_used(bool from_now) { return Cache::get().most_used(from_now); }
extern "C" void backend_sleep(Handle stream) {
  const Context context(*backend_device());
  double_enqueue(stream, [](void*) { ::usleep(300'000); }, nullptr);
}

// Torch has made its hooks by now, and asks its registry no more. Theirs is only a vtable too.
static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
const Hooks* const hooks =
    new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("_copy_from_and_resize", copy_result);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}
// NOLINTEND
