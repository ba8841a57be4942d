#include <unistd.h>

#include <map>
#include <mutex>

#include "base/text.hpp"
#include "device/driver.hpp"
#include "device/kernels.hpp"

namespace roost::device {
namespace {

class Cuda final : public Driver {
 public:
  explicit Cuda(const Library& library) : Driver(Platform::cuda, library) {
    api::CudaTable& table = own_;
    ROOST_CUDA_FUNCTIONS(ROOST_REQUIRE_ENTRY)
    ROOST_LATE_CUDA_FUNCTIONS(ROOST_FIND_ENTRY)
  }

  std::string describe(int status) const override {
    const char* words = nullptr;
    own_.cuGetErrorString(status, &words);
    return words == nullptr ? "unknown error" : words;
  }

  std::string release() const override {
    int number = 0;
    check(version(&number), "get the driver's version");
    return text("CUDA {}.{}", number / 1000, number % 1000 / 10);
  }

  bool means_none(int status) const override {
    return status == api::no_device || status == api::cuda_stub_library;
  }

  int enter(int ordinal) const override {
    check(own_.cuCtxPushCurrent_v2(context_of(ordinal)), "use a GPU");
    return 0;
  }

  void leave(int /*earlier*/) const override {
    api::Handle left = nullptr;
    own_.cuCtxPopCurrent_v2(&left);
  }

  // It exports whole pages, and the file begins with the first of them.
  std::optional<DmaBuf> dma_buf(const Bytes& memory) const override {
    if (own_.cuMemGetHandleForAddressRange == nullptr) return std::nullopt;
    const auto page = static_cast<std::size_t>(::getpagesize());
    const std::size_t offset = reinterpret_cast<std::uintptr_t>(memory.data()) % page;
    const std::size_t size = (offset + memory.size() + page - 1) / page * page;
    int file = -1;
    if (!succeeded(own_.cuMemGetHandleForAddressRange(&file, memory.data() - offset, size,
                                                      api::cuda_dma_buf, 0))) {
      return std::nullopt;
    }
    return DmaBuf{Fd(file), offset};
  }

  std::string add_kernel() const override { return add_kernel_ptx; }
  Library collectives() const override { return Library::open("libnccl", {".2"}); }

 private:
  api::Handle context_of(int ordinal) const {
    const std::scoped_lock lock(mutex_);
    api::Handle& context = contexts_[ordinal];
    if (context == nullptr) {
      const std::string action = text("open GPU {}", ordinal);
      int handle = 0;
      check(device(&handle, ordinal), action);
      check(own_.cuDevicePrimaryCtxRetain(&context, handle), action);
    }
    return context;
  }

  api::CudaTable own_;
  mutable std::mutex mutex_;
  mutable std::map<int, api::Handle> contexts_;
};

}  // namespace

std::unique_ptr<Driver> load_cuda() {
  return std::make_unique<Cuda>(Library::open("libcuda", {".1"}));
}

}  // namespace roost::device
