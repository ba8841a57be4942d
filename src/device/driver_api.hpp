#pragma once

// All that Roost knows of libcuda, libamdhip64, libhsa-runtime64 and libhiprtc, so that a build
// needs none of their headers. tests/vendors/ holds each line against those. Every function of a
// table returns a status.

#include <array>
#include <cstddef>
#include <cstdint>

namespace roost::device::api {

using Handle = void*;  // A stream, an event, a context, a module, a function or a program.

struct Uuid {
  std::array<unsigned char, 16> bytes;
};

struct IpcName {
  std::array<char, 64> bytes;
};

// The start of what HSA tells of a GPU's fault.
struct HsaEvent {
  int type = 0;
  std::uint64_t gpu = 0;
  std::uint32_t unread = 0;
  std::uint32_t reset_cause = 0;   // Of a hardware exception.
  std::uint32_t fault_reason = 0;  // Of a memory fault.
};

using HsaEventHandler = int (*)(const HsaEvent*, void*);

// clang-format off

// The entry, CUDA's name, HIP's name, and the parameters.
#define ROOST_DRIVER_FUNCTIONS(X)                                                                 \
  X(init, cuInit, hipInit, (unsigned))                                                            \
  X(version, cuDriverGetVersion, hipDriverGetVersion, (int*))                                     \
  X(count, cuDeviceGetCount, hipGetDeviceCount, (int*))                                           \
  X(device, cuDeviceGet, hipDeviceGet, (int*, int))                                               \
  X(name, cuDeviceGetName, hipDeviceGetName, (char*, int, int))                                   \
  X(uuid, cuDeviceGetUuid_v2, hipDeviceGetUuid, (Uuid*, int))                                     \
  X(bus, cuDeviceGetPCIBusId, hipDeviceGetPCIBusId, (char*, int, int))                            \
  X(total_memory, cuDeviceTotalMem_v2, hipDeviceTotalMem, (std::size_t*, int))                    \
  X(allocate, cuMemAlloc_v2, hipMalloc, (void**, std::size_t))                                    \
  X(free, cuMemFree_v2, hipFree, (void*))                                                         \
  X(allocate_pinned, cuMemHostAlloc, hipHostMalloc, (void**, std::size_t, unsigned))              \
  X(free_pinned, cuMemFreeHost, hipHostFree, (void*))                                             \
  X(allocation_of, cuMemGetAddressRange_v2, hipMemGetAddressRange, (void**, std::size_t*, void*)) \
  X(copy_in, cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, (void*, void*, std::size_t, Handle))       \
  X(copy_out, cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, (void*, void*, std::size_t, Handle))      \
  X(copy_within, cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, (void*, void*, std::size_t, Handle))   \
  X(fill, cuMemsetD8Async, hipMemsetD8Async, (void*, unsigned char, std::size_t, Handle))         \
  X(make_stream, cuStreamCreate, hipStreamCreateWithFlags, (Handle*, unsigned))                   \
  X(end_stream, cuStreamDestroy_v2, hipStreamDestroy, (Handle))                                   \
  X(query_stream, cuStreamQuery, hipStreamQuery, (Handle))                                        \
  X(finish_stream, cuStreamSynchronize, hipStreamSynchronize, (Handle))                           \
  X(await_event, cuStreamWaitEvent, hipStreamWaitEvent, (Handle, Handle, unsigned))               \
  X(make_event, cuEventCreate, hipEventCreateWithFlags, (Handle*, unsigned))                      \
  X(end_event, cuEventDestroy_v2, hipEventDestroy, (Handle))                                      \
  X(record_event, cuEventRecord, hipEventRecord, (Handle, Handle))                                \
  X(share, cuIpcGetMemHandle, hipIpcGetMemHandle, (IpcName*, void*))                              \
  X(map, cuIpcOpenMemHandle_v2, hipIpcOpenMemHandle, (void**, IpcName, unsigned))                 \
  X(unmap, cuIpcCloseMemHandle, hipIpcCloseMemHandle, (void*))                                    \
  X(load_module, cuModuleLoadData, hipModuleLoadData, (Handle*, const void*))                     \
  X(find_kernel, cuModuleGetFunction, hipModuleGetFunction, (Handle*, Handle, const char*))       \
  X(launch, cuLaunchKernel, hipModuleLaunchKernel,                                                \
    (Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle,        \
     void**, void**))

// The name here, CUDA's, HIP's, and the value.
#define ROOST_DRIVER_CONSTANTS(X)                                                                 \
  X(success, CUDA_SUCCESS, hipSuccess, 0)                                                         \
  X(no_device, CUDA_ERROR_NO_DEVICE, hipErrorNoDevice, 100)                                       \
  X(invalid_device, CUDA_ERROR_INVALID_DEVICE, hipErrorInvalidDevice, 101)                        \
  X(not_ready, CUDA_ERROR_NOT_READY, hipErrorNotReady, 600)                                       \
  X(apart_from_default_stream, CU_STREAM_NON_BLOCKING, hipStreamNonBlocking, 1)                   \
  X(without_timing, CU_EVENT_DISABLE_TIMING, hipEventDisableTiming, 2)                            \
  X(for_every_gpu, CU_MEMHOSTALLOC_PORTABLE, hipHostMallocPortable, 1)                            \
  X(with_peer_access, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, hipIpcMemLazyEnablePeerAccess, 1)

// Where the two differ: the vendor's name, and the parameters.
#define ROOST_CUDA_FUNCTIONS(X)                                                                   \
  X(cuDevicePrimaryCtxRetain, (Handle*, int))                                                     \
  X(cuCtxPushCurrent_v2, (Handle))                                                                \
  X(cuCtxPopCurrent_v2, (Handle*))                                                                \
  X(cuGetErrorString, (int, const char**))

// It came with CUDA 11.7, and Roost does without it.
#define ROOST_LATE_CUDA_FUNCTIONS(X)                                                              \
  X(cuMemGetHandleForAddressRange, (void*, void*, std::size_t, int, unsigned long long))

#define ROOST_HIP_FUNCTIONS(X)                                                                    \
  X(hipGetDevice, (int*))                                                                         \
  X(hipSetDevice, (int))                                                                          \
  X(hipGetLastError, ())

// HSA lies below HIP. Roost does without those that it lacks.
#define ROOST_HSA_FUNCTIONS(X)                                                                    \
  X(hsa_amd_portable_export_dmabuf, (const void*, std::size_t, int*, std::uint64_t*))             \
  X(hsa_amd_register_system_event_handler, (HsaEventHandler, void*))

#define ROOST_HIPRTC_FUNCTIONS(X)                                                                 \
  X(hiprtcCreateProgram, (Handle*, const char*, const char*, int, const char**, const char**))    \
  X(hiprtcCompileProgram, (Handle, int, const char**))                                            \
  X(hiprtcGetProgramLogSize, (Handle, std::size_t*))                                              \
  X(hiprtcGetProgramLog, (Handle, char*))                                                         \
  X(hiprtcGetCodeSize, (Handle, std::size_t*))                                                    \
  X(hiprtcGetCode, (Handle, char*))                                                               \
  X(hiprtcDestroyProgram, (Handle*))

// clang-format on

// NOLINTBEGIN(bugprone-macro-parentheses)
#define ROOST_CONSTANT(name, cuda, hip, value) constexpr int name = value;
#define ROOST_SHARED_ENTRY(entry, cuda, hip, parameters) int(*entry) parameters = nullptr;
#define ROOST_ENTRY(name, parameters) int(*name) parameters = nullptr;
// For a function that has a `library` and a `table`.
#define ROOST_REQUIRE_ENTRY(name, parameters) library.require(table.name, #name);
#define ROOST_FIND_ENTRY(name, parameters) library.find(table.name, #name);
// NOLINTEND(bugprone-macro-parentheses)

ROOST_DRIVER_CONSTANTS(ROOST_CONSTANT)
constexpr int cuda_stub_library = 34;
constexpr int cuda_dma_buf = 1;
constexpr int hsa_error = 0x1000;
constexpr int hsa_memory_fault = 0;
constexpr int hsa_hardware_exception = 1;
constexpr std::uint32_t hsa_fault_by_ecc = (1U << 4U) | (1U << 6U);
constexpr std::uint32_t hsa_fault_by_hang = 1U << 31U;
constexpr std::uint32_t hsa_reset_by_ecc = 1U << 1U;

struct DriverTable {
  ROOST_DRIVER_FUNCTIONS(ROOST_SHARED_ENTRY)
};

struct CudaTable {
  ROOST_CUDA_FUNCTIONS(ROOST_ENTRY)
  ROOST_LATE_CUDA_FUNCTIONS(ROOST_ENTRY)
};

struct HipTable {
  ROOST_HIP_FUNCTIONS(ROOST_ENTRY)
  const char* (*hipGetErrorString)(int) = nullptr;
};

struct HsaTable {
  ROOST_HSA_FUNCTIONS(ROOST_ENTRY)
};

struct HiprtcTable {
  ROOST_HIPRTC_FUNCTIONS(ROOST_ENTRY)
};

}  // namespace roost::device::api
