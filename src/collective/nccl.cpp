#include "collective/nccl.hpp"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>
#include <utility>

#include "base/environment.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "device/driver.hpp"

namespace roost::collective {
namespace {

constexpr Duration between_looks = std::chrono::microseconds(200);
constexpr Duration usual_abort = std::chrono::seconds(1);

template <typename T>
bool is_ready_by(const std::future<T>& future, Time deadline) {
  return future.wait_until(deadline) == std::future_status::ready;
}

}  // namespace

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

bool Nccl::is_settled(api::Handle communicator) const {
  int state = api::nccl_success;
  is_done(ncclCommGetAsyncError(communicator, &state), "tell its state");
  if (!is_done(state, "go on")) return false;
  // Before 2.26, only such a call frees the job, which lies in this thread's storage.
  int ranks = 0;
  return is_done(ncclCommCount(communicator, &ranks), "go on");
}

Communicator::Communicator(int gpu, std::string invitation, std::uint32_t rank, std::uint32_t ranks)
    : gpu_(gpu), invitation_(std::move(invitation)), stream_(device::gpu(gpu).make_stream()) {
  api::UniqueId id{};
  if (invitation_.size() != id.bytes.size()) throw Error(Fault::protocol, "a bad invitation came");
  std::ranges::copy(invitation_, id.bytes.begin());
  std::promise<api::Handle> connected;
  connected_ = connected.get_future();
  std::packaged_task<void()> life([=, &nccl = nccl_, ending = ending_.get_token(), stream = stream_,
                                   connected = std::move(connected)]() mutable {
    std::unique_ptr<device::OnGpu> here;
    api::Handle handle = nullptr;
    try {
      here = std::make_unique<device::OnGpu>(gpu);
      api::Config config;
      nccl.is_done(nccl.ncclCommInitRankConfig(&handle, static_cast<int>(ranks), id,
                                               static_cast<int>(rank), &config),
                   "connect");
      while (!ending.stop_requested() && !nccl.is_settled(handle)) {
        std::this_thread::sleep_for(between_looks);
      }
      connected.set_value(handle);
    } catch (const Error&) {
      connected.set_exception(std::current_exception());
    }
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait(lock, ending, [] { return false; });
    if (handle != nullptr) nccl.ncclCommAbort(handle);
  });
  ended_ = life.get_future();
  std::thread(std::move(life)).detach();
}

Communicator::~Communicator() { ROOST_ASSERT(ending_.stop_requested()); }

bool Communicator::poll() {
  if (handle_ == nullptr) {
    if (is_ready_by(connected_, {})) handle_ = connected_.get();
    return handle_ != nullptr;
  }
  const device::OnGpu here(gpu_);
  if (!nccl_.is_settled(handle_)) return false;
  is_launching_ = false;
  return true;
}

void Communicator::begin(std::span<const Move> moves) {
  const device::OnGpu here(gpu_);
  auto* const stream = reinterpret_cast<api::Handle>(stream_->id());  // NOLINT(*-no-int-to-ptr)
  is_launching_ = true;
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
  if (!ending_.request_stop()) return;
  const Time began = Clock::now();
  // The abort itself may wait until this host's other ranks get to theirs. That does no harm once
  // the stream is empty, and nothing is on its way there.
  if (!is_launching_ || is_ready_by(ended_, began + patience)) {
    std::packaged_task<void()> finish([stream = stream_] { stream->finish(); });
    std::future<void> finished = finish.get_future();
    std::thread(std::move(finish)).detach();
    if (is_ready_by(finished, began + patience)) {
      ended_.wait_until(began + std::min(patience, usual_abort));
      finished.get();
      return;
    }
  }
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
