#include <filesystem>

#include "base/environment.hpp"
#include "base/text.hpp"
#include "device/driver.hpp"
#include "device/fatal.hpp"
#include "device/kernels.hpp"

namespace roost::device {
namespace {

std::vector<std::string> hip_versions() { return {"", ".7", ".6"}; }

// The HSA that this HIP uses, since a search in a library covers those that it depends on.
api::HsaTable hsa_below(const Library& library) {
  api::HsaTable table;
  ROOST_HSA_FUNCTIONS(ROOST_FIND_ENTRY)
  return table;
}

// On a thread of HSA's. Unless a handler succeeds, HSA then prints the details and aborts.
int on_hsa_event(const api::HsaEvent* event, void* /*data*/) {
  constexpr std::string_view ecc = "ROCm reports an uncorrectable ECC error";
  constexpr std::string_view hang = "ROCm has reset a GPU that hangs";
  if (event->type == api::hsa_hardware_exception) {
    record_fatal((event->reset_cause & api::hsa_reset_by_ecc) != 0 ? ecc : hang);
  } else if (event->type == api::hsa_memory_fault) {
    std::string_view cause = "ROCm reports an illegal memory access";
    if ((event->fault_reason & api::hsa_fault_by_hang) != 0) cause = hang;
    if ((event->fault_reason & api::hsa_fault_by_ecc) != 0) cause = ecc;
    record_fatal(cause);
  }
  return api::hsa_error;
}

class Rocm final : public Driver {
 public:
  explicit Rocm(const Library& library)
      : Driver(Platform::rocm, library), library_(library), hsa_(hsa_below(library)) {
    api::HipTable& table = own_;
    ROOST_HIP_FUNCTIONS(ROOST_REQUIRE_ENTRY)
    library.require(table.hipGetErrorString, "hipGetErrorString");
  }

  // From ROCm 7 on, a thread's last error outlasts later successes, and torch would raise it.
  bool succeeded(int status) const override {
    if (status != api::success) own_.hipGetLastError();
    return status == api::success;
  }

  std::string describe(int status) const override { return own_.hipGetErrorString(status); }

  std::string release() const override {
    int number = 0;
    check(version(&number), "get the driver's version");
    return text("ROCm {}.{}", number / 10'000'000, number / 100'000 % 100);
  }

  bool means_none(int status) const override {
    return status == api::no_device || status == api::invalid_device;
  }

  // HIP has deprecated contexts.
  int enter(int ordinal) const override {
    int earlier = 0;
    check(own_.hipGetDevice(&earlier), "use a GPU");
    check(own_.hipSetDevice(ordinal), "use a GPU");
    return earlier;
  }

  void leave(int earlier) const override { succeeded(own_.hipSetDevice(earlier)); }

  // Without options, it compiles for the calling thread's GPU.
  std::string add_kernel() const override {
    const api::HiprtcTable rtc = load_compiler();
    api::Handle program = nullptr;
    int status =
        rtc.hiprtcCreateProgram(&program, add_kernel_hip, "roost.hip", 0, nullptr, nullptr);
    if (status != 0) throw Error(Fault::gpu, text("hiprtc does not start (error {})", status));
    const auto fetch = [&](auto* get_size, auto* get_contents) {
      std::size_t size = 0;
      std::string contents(get_size(program, &size) == 0 ? size : 0, '\0');
      if (!contents.empty()) get_contents(program, contents.data());
      return contents;
    };
    status = rtc.hiprtcCompileProgram(program, 0, nullptr);
    std::string output = status == 0 ? fetch(rtc.hiprtcGetCodeSize, rtc.hiprtcGetCode)
                                     : fetch(rtc.hiprtcGetProgramLogSize, rtc.hiprtcGetProgramLog);
    rtc.hiprtcDestroyProgram(&program);
    if (status == 0) return output;
    throw Error(Fault::gpu, text("hiprtc cannot compile for this GPU (error {}); check that this "
                                 "ROCm supports it. {}",
                                 status, output.c_str()));
  }

  // The file holds a whole block of the driver's, in which several allocations may lie. Only HSA
  // tells where the range is: HIP's function for this drops the offset.
  std::optional<DmaBuf> dma_buf(const Bytes& memory) const override {
    int file = -1;
    std::uint64_t offset = 0;
    if (hsa_.hsa_amd_portable_export_dmabuf == nullptr ||
        hsa_.hsa_amd_portable_export_dmabuf(memory.data(), memory.size(), &file, &offset) != 0) {
      return std::nullopt;
    }
    return DmaBuf{Fd(file), offset};
  }

  void watch_for_faults() const override {
    if (hsa_.hsa_amd_register_system_event_handler == nullptr) return;
    hsa_.hsa_amd_register_system_event_handler(&on_hsa_event, nullptr);
  }

  Library collectives() const override { return beside("librccl", {".1", ""}); }

 private:
  // Another installation's copy would bring a second HIP with it.
  Library beside(std::string_view stem, const std::vector<std::string>& versions) const {
    return Library::open(stem, versions, {std::filesystem::path(path()).parent_path()});
  }

  api::HiprtcTable load_compiler() const {
    api::HiprtcTable table;
    library_.find(table.hiprtcCreateProgram, "hiprtcCreateProgram");  // It was here before ROCm 7.
    const Library library =
        table.hiprtcCreateProgram == nullptr ? beside("libhiprtc", hip_versions()) : library_;
    ROOST_HIPRTC_FUNCTIONS(ROOST_REQUIRE_ENTRY)
    return table;
  }

  Library library_;
  api::HipTable own_;
  api::HsaTable hsa_;
};

}  // namespace

std::unique_ptr<Driver> load_rocm() {
  const std::string_view root = variable("ROCM_PATH");
  const std::string folder = text("{}/lib", root.empty() ? "/opt/rocm" : root);
  return std::make_unique<Rocm>(Library::open("libamdhip64", hip_versions(), {folder}));
}

}  // namespace roost::device
