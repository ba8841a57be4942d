#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/library.hpp"
#include "device/device.hpp"
#include "device/driver_api.hpp"

namespace roost::device {

enum class Platform : std::uint8_t { none, cuda, rocm };

// One vendor's library. Only its two subclasses know which. Any thread.
class Driver : public api::DriverTable {
 public:
  // That of this process, started. Throws if there is none with a GPU.
  static const Driver& get();

  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  Platform platform() const { return platform_; }
  const std::string& path() const { return path_; }

  // Every status must pass through one of these two.
  virtual bool succeeded(int status) const { return status == api::success; }
  void check(int status, std::string_view action) const;

  virtual std::string describe(int status) const = 0;
  virtual std::string release() const = 0;
  // Whether that status of init() says only that this machine has no such GPU.
  virtual bool means_none(int status) const = 0;
  // Makes a GPU the calling thread's, in the context that torch uses. Returns what leave() needs.
  virtual int enter(int ordinal) const = 0;
  virtual void leave(int earlier) const = 0;
  // For load_module(), on the calling thread's GPU.
  virtual std::string add_kernel() const = 0;
  // On a thread that has the memory's GPU. Null if the driver cannot export it.
  virtual std::optional<DmaBuf> dma_buf(const Bytes& memory) const = 0;
  // Once it is started: has the faults recorded for which the driver itself ends the process.
  virtual void watch_for_faults() const {}
  // NCCL or RCCL.
  virtual Library collectives() const = 0;

 protected:
  Driver(Platform platform, const Library& library);

 private:
  Platform platform_;
  std::string path_;
};

// Each throws if its library does not load.
std::unique_ptr<Driver> load_cuda();
std::unique_ptr<Driver> load_rocm();

// A thread's GPU for a scope. The thread may be torch's, whose own choice must come back.
class OnGpu {
 public:
  explicit OnGpu(int ordinal) : driver_(Driver::get()), earlier_(driver_.enter(ordinal)) {}
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu() { driver_.leave(earlier_); }

 private:
  const Driver& driver_;
  int earlier_;
};

// What this process has found. GPU_PLATFORM may name the only platform to try, or none.
struct Survey {
  Platform platform = Platform::none;
  std::string release;
  std::string library;
  std::vector<DeviceFacts> gpus;
  std::string why_none;
  bool is_broken = false;  // A driver has failed otherwise than for the lack of a GPU.
};

// It starts the driver, after which a fork of this process can use no GPU.
const Survey& survey();
// Whether that might find any. It starts no driver.
bool has_gpu_library();
// Copies and adds there once. Throws what goes wrong.
void try_gpu(int ordinal);

}  // namespace roost::device
