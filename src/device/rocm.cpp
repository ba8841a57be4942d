#include <filesystem>

#include "base/environment.hpp"
#include "base/text.hpp"
#include "device/driver.hpp"
#include "device/kernels.hpp"

namespace roost::device {
namespace {

std::vector<std::string> hip_versions() { return {"", ".7", ".6"}; }

class Rocm final : public Driver {
 public:
  explicit Rocm(const Library& library) : Driver(Platform::rocm, library), library_(library) {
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
};

}  // namespace

std::unique_ptr<Driver> load_rocm() {
  const std::string_view root = variable("ROCM_PATH");
  const std::string folder = text("{}/lib", root.empty() ? "/opt/rocm" : root);
  return std::make_unique<Rocm>(Library::open("libamdhip64", hip_versions(), {folder}));
}

}  // namespace roost::device
