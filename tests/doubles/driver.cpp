// libcuda, libamdhip64, HSA and libhiprtc. It is stricter than they are: it refuses memory that is
// not pinned, and any call from the fork of a process that has started it.

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "control.hpp"
#include "device/driver_api.hpp"
#include "device/kernels.hpp"
#include "machine.hpp"

using namespace roost::doubles;
using namespace roost::device::api;

namespace {

std::atomic<pid_t> started_in = 0;
char adds_doubles = 0;  // Its address is that kernel's handle.
thread_local int last_error = 0;
std::atomic<HsaEventHandler> hsa_handler = nullptr;

struct Event {
  Queue* queue = nullptr;
  std::uint64_t count = 0;
};

// Runs the body of a call, unless something is against it.
template <typename Body>
int call(const char* function, Body body, bool needs_gpu = true) {
  int status = started_in == ::getpid() ? injected("*") : not_initialised;
  if (status == success) status = injected(function);
  if (status == success && needs_gpu && thread_gpus().empty()) status = invalid_context;
  if (status == success) status = body();
  if (status != success) last_error = status;
  return status;
}

int unless(bool is_fine, int status = invalid_value) { return is_fine ? success : status; }

template <typename Body>
int about(const char* function, int device, Body body) {
  const auto checked = [&] {
    if (device < 0 || std::cmp_greater_equal(device, visible_gpus().size())) return invalid_device;
    body(visible_gpus()[static_cast<std::size_t>(device)]);
    return success;
  };
  return call(function, checked, false);
}

template <typename T>
int give(T* out, std::type_identity_t<T> value) {
  *out = value;
  return success;
}

void* pinned(void* start, std::size_t size) {
  const auto allocation = allocation_of(start, size);
  return allocation && allocation->back_door == nullptr ? start : nullptr;
}

int copy_later(void* to, const void* from, std::size_t size, Handle stream) {
  if (to == nullptr || from == nullptr) return invalid_value;
  Queue::of(stream).add([=] { std::memmove(to, from, size); });
  return success;
}

const char* words_for(int status) {
  switch (status) {
    case out_of_memory:
      return "out of memory";
    case 214:
      return "uncorrectable ECC error encountered";
    case 700:
      return "an illegal memory access was encountered";
    case 803:
      return "system has unsupported display driver / cuda driver combination";
    case 999:
      return "unknown error";
    default:
      return "a call was wrong";
  }
}

// The file's position says where the export begins, for the double of libibverbs.
int export_from(std::int64_t offset) {
  const int file = ::open(("/proc/self/fd/" + std::to_string(memory_file())).c_str(), O_RDWR);
  ::lseek(file, offset, SEEK_SET);
  return file;
}

constexpr std::string_view hip_binary = "the double's code object";

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage, readability-non-const-parameter,
// *-inconsistent-declaration-*)
extern "C" {

int double_init(unsigned flags) {
  pid_t nobody = 0;
  started_in.compare_exchange_strong(nobody, ::getpid());
  return call(
      "init",
      [&] { return flags == 0 ? unless(!visible_gpus().empty(), no_device) : invalid_value; },
      false);
}

int double_version(int* version) { return give(version, is_hip() ? 70'253'211 : 12'080); }

int double_count(int* count) {
  return call("count", [&] { return give(count, static_cast<int>(visible_gpus().size())); }, false);
}

int double_device(int* device, int ordinal) {
  return about("device", ordinal, [&](int) { *device = ordinal; });
}

int double_name(char* name, int size, int device) {
  return about("name", device,
               [&](int) { std::strncpy(name, "Double", static_cast<std::size_t>(size)); });
}

int double_uuid(Uuid* uuid, int device) {
  return about("uuid", device, [&](int gpu) { uuid->bytes.fill(static_cast<unsigned char>(gpu)); });
}

int double_bus(char* bus, int size, int device) {
  return about("bus", device, [&](int gpu) {
    std::snprintf(bus, static_cast<std::size_t>(size), "0000:A%d:00.0", gpu);
  });
}

int double_total_memory(std::size_t* size, int device) {
  return about("total_memory", device, [&](int) { *size = memory_of_a_gpu; });
}

int double_allocate(void** start, std::size_t size) {
  return call("allocate", [&] {
    if (size > memory_of_a_gpu) return out_of_memory;
    return size == 0 ? invalid_value : give(start, allocate_on_gpu(size));
  });
}

int double_free(void* start) {
  return call("free", [&] { return unless(release(start)); });
}

int double_allocate_pinned(void** start, std::size_t size, unsigned /*flags*/) {
  return call("allocate_pinned", [&] { return give(start, allocate_pinned(size)); });
}

int double_free_pinned(void* start) { return double_free(start); }

int double_allocation_of(void** start, std::size_t* size, void* within) {
  return call("allocation_of", [&] {
    const auto allocation = allocation_of(within);
    if (!allocation) return invalid_value;
    *size = allocation->size;
    return give(start, allocation->start);
  });
}

int double_copy_in(void* to, void* from, std::size_t size, Handle stream) {
  return call("copy_in",
              [&] { return copy_later(back_door(to, size), pinned(from, size), size, stream); });
}

int double_copy_out(void* to, void* from, std::size_t size, Handle stream) {
  return call("copy_out",
              [&] { return copy_later(pinned(to, size), back_door(from, size), size, stream); });
}

int double_copy_within(void* to, void* from, std::size_t size, Handle stream) {
  return call("copy_within",
              [&] { return copy_later(back_door(to, size), back_door(from, size), size, stream); });
}

int double_fill(void* start, unsigned char value, std::size_t size, Handle stream) {
  return call("fill", [&] {
    void* memory = back_door(start, size);
    if (memory != nullptr) Queue::of(stream).add([=] { std::memset(memory, value, size); });
    return unless(memory != nullptr);
  });
}

int double_make_stream(Handle* stream, unsigned flags) {
  return call("make_stream", [&] {
    return flags == apart_from_default_stream ? give(stream, Queue::make()) : invalid_value;
  });
}

int double_end_stream(Handle stream) {
  Queue::of(stream).close();
  return success;
}

int double_query_stream(Handle stream) {
  return call("query_stream", [&] { return unless(Queue::of(stream).is_idle(), not_ready); });
}

int double_finish_stream(Handle stream) {
  Queue::of(stream).await(Queue::of(stream).added());
  return call("finish_stream", [] { return success; });
}

int double_await_event(Handle stream, Handle event, unsigned /*flags*/) {
  return call("await_event", [&] {
    const Event now = *static_cast<Event*>(event);
    if (now.queue != nullptr) Queue::of(stream).add([now] { now.queue->await(now.count); });
    return success;
  });
}

int double_make_event(Handle* event, unsigned /*flags*/) {
  return call("make_event", [&] { return give(event, new Event); });
}

int double_end_event(Handle event) {
  delete static_cast<Event*>(event);
  return success;
}

int double_record_event(Handle event, Handle stream) {
  return call("record_event", [&] {
    return give(static_cast<Event*>(event), {&Queue::of(stream), Queue::of(stream).added()});
  });
}

int double_share(IpcName* name, void* start) {
  return call("share", [&] {
    const auto allocation = allocation_of(start);
    if (!allocation || allocation->start != start || allocation->offset < 0) return invalid_value;
    const SharedRange range{::getpid(), memory_file(), allocation->offset, allocation->size};
    std::memcpy(name->bytes.data(), &range, sizeof range);
    return success;
  });
}

int double_map(void** start, IpcName name, unsigned /*flags*/) {
  return call("map", [&] {
    SharedRange range;
    std::memcpy(static_cast<void*>(&range), name.bytes.data(), sizeof range);
    if (range.pid == ::getpid()) return invalid_context;
    *start = map_from(range);
    return unless(*start != nullptr);
  });
}

int double_unmap(void* start) {
  return call("unmap", [&] { return unless(release(start)); });
}

int double_load_module(Handle* module, const void* image) {
  return call("load_module", [&] {
    const std::string_view expected = is_hip() ? hip_binary : roost::device::add_kernel_ptx;
    *module = &started_in;
    return unless(static_cast<const char*>(image) == expected);
  });
}

int double_find_kernel(Handle* kernel, Handle module, const char* name) {
  const bool of_doubles = name == std::string_view("roost_add_doubles");
  *kernel = of_doubles ? &adds_doubles : module;
  return call("find_kernel",
              [&] { return unless(of_doubles || name == std::string_view("roost_add")); });
}

int double_launch(Handle kernel, unsigned blocks, unsigned /*y*/, unsigned /*z*/, unsigned threads,
                  unsigned /*y*/, unsigned /*z*/, unsigned /*shared*/, Handle stream,
                  void** arguments, void** /*extra*/) {
  const auto add = [&]<typename T>(T /*zero*/) {
    const std::uint64_t count = *static_cast<std::uint64_t*>(arguments[3]);
    std::array<T*, 3> vectors{};
    for (std::size_t i = 0; i < vectors.size(); ++i) {
      void* start = *static_cast<void**>(arguments[i]);
      if (reinterpret_cast<std::uintptr_t>(start) % sizeof(T) != 0) return invalid_value;
      vectors.at(i) = reinterpret_cast<T*>(back_door(start, count * sizeof(T)));
      if (vectors.at(i) == nullptr) return invalid_value;
    }
    Queue::of(stream).add([=] {
      for (std::size_t i = 0; i < count; ++i) vectors[0][i] = vectors[1][i] + vectors[2][i];
    });
    return unless((kernel == &started_in || kernel == &adds_doubles) && blocks > 0 &&
                  threads == 256);
  };
  return call("launch", [&] { return kernel == &adds_doubles ? add(0.0) : add(0.0F); });
}

#define ROOST_EXPORT(entry, cuda, hip, parameters)              \
  int cuda parameters __attribute__((alias("double_" #entry))); \
  int hip parameters __attribute__((alias("double_" #entry)));
ROOST_DRIVER_FUNCTIONS(ROOST_EXPORT)

// So that those below cannot differ from the tables.
#define ROOST_DECLARE(name, parameters) int name parameters;
ROOST_CUDA_FUNCTIONS(ROOST_DECLARE)
ROOST_LATE_CUDA_FUNCTIONS(ROOST_DECLARE)
ROOST_HIP_FUNCTIONS(ROOST_DECLARE)
ROOST_HSA_FUNCTIONS(ROOST_DECLARE)
ROOST_HIPRTC_FUNCTIONS(ROOST_DECLARE)

int cuDevicePrimaryCtxRetain(Handle* context, int device) {
  static std::array<int, 8> contexts{0, 1, 2, 3, 4, 5, 6, 7};
  return about("cuDevicePrimaryCtxRetain", device,
               [&](int) { *context = &contexts.at(static_cast<std::size_t>(device)); });
}

int cuCtxPushCurrent_v2(Handle context) {
  thread_gpus().push_back(*static_cast<int*>(context));
  return success;
}

int cuCtxPopCurrent_v2(Handle* /*context*/) {
  thread_gpus().pop_back();
  return success;
}

int cuMemGetHandleForAddressRange(void* handle, void* start, std::size_t size, int type,
                                  unsigned long long /*flags*/) {
  return call("export", [&] {
    const auto allocation = allocation_of(start, size);
    const auto page = static_cast<std::size_t>(::getpagesize());
    if (is_hip() || !allocation || type != cuda_dma_buf || size % page != 0 ||
        reinterpret_cast<std::uintptr_t>(start) % page != 0) {
      return invalid_value;
    }
    const std::int64_t within = static_cast<std::byte*>(start) - allocation->start;
    return give(static_cast<int*>(handle), export_from(allocation->offset + within));
  });
}

// As ROCm does, it exports a whole block, in which other allocations lie before this one.
int hsa_amd_portable_export_dmabuf(const void* start, std::size_t size, int* file,
                                   std::uint64_t* offset) {
  const auto allocation = allocation_of(start, size);
  if (injected("export") != 0 || !is_hip() || !allocation) return hsa_error;
  constexpr std::int64_t block = 2 << 20;
  const std::int64_t within = static_cast<const std::byte*>(start) - allocation->start;
  *offset = static_cast<std::uint64_t>((allocation->offset % block) + within);
  return give(file, export_from(allocation->offset / block * block));
}

int hsa_amd_register_system_event_handler(HsaEventHandler handler, void* /*data*/) {
  hsa_handler = handler;
  return success;
}

void double_raise_hsa_event(int type, unsigned cause) {
  HsaEvent event{.type = type};
  (type == hsa_memory_fault ? event.fault_reason : event.reset_cause) = cause;
  if (const HsaEventHandler handler = hsa_handler;
      handler == nullptr || handler(&event, nullptr) != success) {
    std::abort();
  }
}

int cuGetErrorString(int status, const char** words) { return give(words, words_for(status)); }
const char* hipGetErrorString(int status) { return words_for(status); }
int hipGetLastError() { return std::exchange(last_error, success); }
int hipGetDevice(int* device) {
  return give(device, thread_gpus().empty() ? -1 : thread_gpus().back());
}
int hipSetDevice(int device) { return give(&thread_gpus().back(), device); }

int hiprtcCreateProgram(Handle* program, const char* source, const char* /*name*/, int /*count*/,
                        const char** /*headers*/, const char** /*names*/) {
  *program = &started_in;
  return unless(source == std::string_view(roost::device::add_kernel_hip));
}

int hiprtcCompileProgram(Handle /*program*/, int /*count*/, const char** /*options*/) {
  return injected("hiprtcCompileProgram");
}

int hiprtcGetCodeSize(Handle /*program*/, std::size_t* size) {
  return give(size, hip_binary.size());
}

int hiprtcGetCode(Handle /*program*/, char* code) {
  hip_binary.copy(code, hip_binary.size());
  return success;
}

int hiprtcGetProgramLogSize(Handle program, std::size_t* size) {
  return hiprtcGetCodeSize(program, size);
}
int hiprtcGetProgramLog(Handle program, char* log) { return hiprtcGetCode(program, log); }
int hiprtcDestroyProgram(Handle* program) { return give(program, nullptr); }
}
// NOLINTEND(misc-use-internal-linkage, readability-non-const-parameter,
// *-inconsistent-declaration-*)
