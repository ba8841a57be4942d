#include "collective/nccl.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <future>
#include <thread>
#include <utility>

#include "base/environment.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "device/driver.hpp"

namespace roost::collective {

Nccl::Nccl(const Library& library) : path_(library.path()) {
  api::NcclTable& table = *this;
  ROOST_NCCL_FUNCTIONS(ROOST_REQUIRE_ENTRY)
  library.require(table.ncclGetErrorString, "ncclGetErrorString");
  library.require(table.ncclGetLastError, "ncclGetLastError");
  is_done(ncclGetVersion(&version_), "tell its version");
}

const Nccl& Nccl::get() {
  if (variable("NCCL_COMM_BLOCKING") == "1") {
    throw Error(Fault::system, "with NCCL_COMM_BLOCKING=1 it could not be aborted; unset that");
  }
  static const Nccl& instance = *new Nccl(device::Driver::get().collectives());
  return instance;
}

std::string Nccl::describe() const {
  return text("{}.{}.{} at {}", version_ / 10'000, version_ / 100 % 100, version_ % 100, path_);
}

std::string Nccl::invite(int gpu) const {
  const device::OnGpu here(gpu);
  api::UniqueId id{};
  is_done(ncclGetUniqueId(&id), "start");
  return {id.bytes.begin(), id.bytes.end()};
}

bool Nccl::is_done(int status, std::string_view action) const {
  if (status == api::nccl_success || status == api::nccl_in_progress) {
    return status == api::nccl_success;
  }
  const std::string_view detail = ncclGetLastError(nullptr);
  throw Error(Fault::system, text("it cannot {}: {}{}{}", action, ncclGetErrorString(status),
                                  detail.empty() ? "" : ": ", detail));
}

Communicator::Communicator(int gpu, std::string invitation, std::uint32_t rank, std::uint32_t ranks)
    : gpu_(gpu), invitation_(std::move(invitation)), stream_(device::gpu(gpu).make_stream()) {
  api::UniqueId id{};
  if (invitation_.size() != id.bytes.size()) throw Error(Fault::protocol, "a bad invitation came");
  std::ranges::copy(invitation_, id.bytes.begin());
  api::Config config;
  const device::OnGpu here(gpu_);
  nccl_.is_done(nccl_.ncclCommInitRankConfig(&handle_, static_cast<int>(ranks), id,
                                             static_cast<int>(rank), &config),
                "connect");
}

Communicator::~Communicator() { ROOST_ASSERT(handle_ == nullptr); }

bool Communicator::poll() {
  int state = api::nccl_success;
  nccl_.is_done(nccl_.ncclCommGetAsyncError(handle_, &state), "tell its state");
  return nccl_.is_done(state, "go on");
}

void Communicator::begin(std::span<const Move> moves) {
  const device::OnGpu here(gpu_);
  auto* const stream = reinterpret_cast<api::Handle>(stream_->id());  // NOLINT(*-no-int-to-ptr)
  nccl_.is_done(nccl_.ncclGroupStart(), "send");
  for (const auto& [way, to, memory] : moves) {
    const auto peer = static_cast<int>(to);
    const int status =
        way == Move::Way::send
            ? nccl_.ncclSend(memory.data(), memory.size(), api::nccl_bytes, peer, handle_, stream)
            : nccl_.ncclRecv(memory.data(), memory.size(), api::nccl_bytes, peer, handle_, stream);
    if (status == api::nccl_success || status == api::nccl_in_progress) continue;
    nccl_.ncclGroupEnd();  // The group belongs to the thread, which torch uses too.
    nccl_.is_done(status, "send");
  }
  nccl_.is_done(nccl_.ncclGroupEnd(), "send");
}

void Communicator::abort(Duration patience) {
  if (handle_ == nullptr) return;
  std::packaged_task<void()> task(
      [&nccl = nccl_, gpu = gpu_, stream = stream_, handle = std::exchange(handle_, nullptr)] {
        const device::OnGpu here(gpu);
        nccl.ncclCommAbort(handle);
        stream->finish();
      });
  std::future<void> aborted = task.get_future();
  std::thread aborting(std::move(task));
  if (aborted.wait_for(patience) == std::future_status::ready) {
    aborting.join();
    aborted.get();
    return;
  }
  aborting.detach();
  // Whoever would catch the error may be waiting for the GPU, and so may an exit.
  std::thread([patience] {
    std::this_thread::sleep_for(patience);
    warn("killing this process, since its GPU is stuck in a collective");
    ::kill(::getpid(), SIGKILL);
  }).detach();
  throw Error(Fault::gpu, text("GPU {} is stuck in a collective, which could not be aborted within "
                               "{} s; only a new process can use it",
                               gpu_, in_seconds(patience)));
}

}  // namespace roost::collective
