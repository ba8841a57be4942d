#pragma once

// The declarations that Roost needs from NCCL, and from RCCL, which has the same names.
// tests/vendors/ checks each of them against the real header.

#include <climits>

#include "device/driver_api.hpp"

namespace roost::collective::api {

using device::api::Handle;

struct UniqueId {
  std::array<char, 128> bytes;
};

// ncclConfig_t as of NCCL 2.14. Later versions read `size` and use defaults for their other fields.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
  // Means "not set". Later versions would otherwise read the padding here.
  int cluster_size = INT_MIN;
};

constexpr int nccl_success = 0;
constexpr int nccl_in_progress = 7;
constexpr int nccl_bytes = 0;

// clang-format off
#define ROOST_NCCL_FUNCTIONS(X)                                     \
  X(ncclGetVersion, (int*))                                         \
  X(ncclGetUniqueId, (UniqueId*))                                   \
  X(ncclCommInitRankConfig, (Handle*, int, UniqueId, int, Config*)) \
  X(ncclCommGetAsyncError, (Handle, int*))                          \
  X(ncclCommCount, (Handle, int*))                                  \
  X(ncclCommAbort, (Handle))                                        \
  X(ncclGroupStart, ())                                             \
  X(ncclGroupEnd, ())                                               \
  X(ncclSend, (const void*, std::size_t, int, int, Handle, Handle)) \
  X(ncclRecv, (void*, std::size_t, int, int, Handle, Handle))
// clang-format on

struct NcclTable {
  ROOST_NCCL_FUNCTIONS(ROOST_ENTRY)
  const char* (*ncclGetErrorString)(int) = nullptr;
  const char* (*ncclGetLastError)(Handle) = nullptr;
};

}  // namespace roost::collective::api
