#include "collective/nccl.hpp"

#include <algorithm>
#include <condition_variable>
#include <thread>
#include <utility>

#include "base/environment.hpp"
#include "base/text.hpp"
#include "device/driver.hpp"
#include "device/fatal.hpp"

namespace roost::collective {
namespace {

constexpr Duration poll_interval = std::chrono::microseconds(200);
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

std::string Nccl::make_communicator_id(int gpu) const {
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
  // Before NCCL 2.26, only a call like this one frees the finished job, which is thread-local.
  int ranks = 0;
  return is_done(ncclCommCount(communicator, &ranks), "go on");
}

Communicator::Communicator(int gpu, std::string communicator_id, std::uint32_t rank,
                           std::uint32_t ranks, std::stop_source abort_source)
    : gpu_(gpu),
      communicator_id_(std::move(communicator_id)),
      rank_(rank),
      ranks_(ranks),
      stream_(device::gpu(gpu).make_stream()),
      abort_source_(std::move(abort_source)) {
  api::UniqueId id{};
  if (communicator_id_.size() != id.bytes.size())
    throw Error(Fault::protocol, "a peer sent a malformed NCCL id");
  std::ranges::copy(communicator_id_, id.bytes.begin());
  std::promise<api::Handle> connected;
  connected_ = connected.get_future();
  std::packaged_task<void()> life([=, &nccl = nccl_, stop = abort_source_.get_token(),
                                   stream = stream_, handle_mutex = handle_mutex_,
                                   connected = std::move(connected)]() mutable {
    std::unique_ptr<device::OnGpu> here;
    api::Handle handle = nullptr;
    try {
      here = std::make_unique<device::OnGpu>(gpu);
      api::Config config;
      nccl.is_done(nccl.ncclCommInitRankConfig(&handle, static_cast<int>(ranks), id,
                                               static_cast<int>(rank), &config),
                   "connect");
      while (!stop.stop_requested() && !nccl.is_settled(handle)) {
        std::this_thread::sleep_for(poll_interval);
      }
      connected.set_value(handle);
    } catch (const Error&) {
      connected.set_exception(std::current_exception());
    }
    std::unique_lock lock(*handle_mutex);
    std::condition_variable_any().wait(lock, stop, [] { return false; });
    lock.unlock();  // From here on, no other call uses the handle.
    if (handle != nullptr) nccl.ncclCommAbort(handle);
  });
  ended_ = life.get_future();
  std::thread(std::move(life)).detach();
}

Communicator::~Communicator() { ROOST_ASSERT(abort_source_.stop_requested()); }

void Communicator::throw_if_aborted() const {
  if (!abort_source_.stop_requested()) return;
  throw Error(Fault::timeout, "it was aborted, as the driver did not answer or a peer was lost");
}

bool Communicator::is_settled() {
  throw_if_aborted();
  if (handle_ == nullptr) {
    if (is_ready_by(connected_, {})) handle_ = connected_.get();
    return handle_ != nullptr;
  }
  const device::OnGpu here(gpu_);
  const std::scoped_lock lock(*handle_mutex_);
  throw_if_aborted();
  if (!nccl_.is_settled(handle_)) return false;
  is_launching_ = false;
  return true;
}

bool Communicator::is_idle() {
  if (!is_settled() || !stream_->is_idle()) return false;
  throw_if_aborted();  // An abort also empties the stream, but with the transfers unfinished.
  return true;
}

void Communicator::begin(std::span<const P2pOp> ops) {
  const device::OnGpu here(gpu_);
  auto* const stream = reinterpret_cast<api::Handle>(stream_->id());  // NOLINT(*-no-int-to-ptr)
  const std::scoped_lock lock(*handle_mutex_);
  throw_if_aborted();
  is_launching_ = true;
  nccl_.is_done(nccl_.ncclGroupStart(), "send");
  for (const auto& [direction, to, memory] : ops) {
    const auto peer = static_cast<int>(to);
    const int status =
        direction == P2pOp::Direction::send
            ? nccl_.ncclSend(memory.data(), memory.size(), api::nccl_bytes, peer, handle_, stream)
            : nccl_.ncclRecv(memory.data(), memory.size(), api::nccl_bytes, peer, handle_, stream);
    if (status == api::nccl_success || status == api::nccl_in_progress) continue;
    nccl_.ncclGroupEnd();  // An open group belongs to the thread, and torch uses this thread too.
    nccl_.is_done(status, "send");
  }
  nccl_.is_done(nccl_.ncclGroupEnd(), "send");
}

void Communicator::abort(Duration timeout) {
  abort_source_.request_stop();
  const Time began = Clock::now();
  // NCCL's abort may block until the other ranks of this host abort too. There is no need to wait
  // for it once the stream is empty and no launch is under way.
  if (!is_launching_ || is_ready_by(ended_, began + timeout)) {
    std::packaged_task<void()> finish([stream = stream_] { stream->finish(); });
    std::future<void> finished = finish.get_future();
    std::thread(std::move(finish)).detach();
    if (is_ready_by(finished, began + timeout)) {
      ended_.wait_until(began + std::min(timeout, usual_abort));
      finished.get();
      return;
    }
  }
  // Kill the process later, since the thread that would catch the error, or the exit itself, may be
  // waiting for the GPU.
  const std::string cause =
      text("GPU {} is stuck in a collective, which could not be aborted within {} s", gpu_,
           in_seconds(timeout));
  std::thread([timeout, cause] {
    std::this_thread::sleep_for(timeout);
    device::kill_process(cause);
  }).detach();
  throw Error(Fault::gpu, cause + "; only a new process can use it");
}

void try_nccl(int gpu, const std::string& communicator_id, std::uint32_t rank, std::uint32_t ranks,
              Duration timeout) {
  const std::uint32_t next = (rank + 1) % ranks;
  const std::uint32_t previous = (rank + ranks - 1) % ranks;
  const auto greeting = [](std::uint32_t from) { return text("from rank {:10}", from); };
  const Bytes sent = device::gpu(gpu).allocate(greeting(rank).size());
  const Bytes received = device::gpu(gpu).allocate(sent.size());
  device::copy(sent, Bytes::copy_of(greeting(rank)));

  Communicator communicator(gpu, communicator_id, rank, ranks);
  const Time deadline = Clock::now() + timeout;
  const auto await = [&](std::string_view what) {
    for (; !communicator.is_idle(); std::this_thread::sleep_for(poll_interval)) {
      if (Clock::now() < deadline) continue;
      throw Error(Fault::timeout, text("it did not {} within {} s", what, in_seconds(timeout)));
    }
  };
  try {
    await("connect");
    if (ranks > 1) {
      communicator.begin(std::array{P2pOp{P2pOp::Direction::send, next, sent},
                                    P2pOp{P2pOp::Direction::receive, previous, received}});
      await("move any data");
    }
  } catch (const Error&) {
    communicator.abort(timeout);
    throw;
  }
  communicator.abort(timeout);
  if (ranks > 1 && device::on_host(received).chars() != greeting(previous)) {
    throw Error(Fault::system, "it delivered wrong bytes");
  }
}

}  // namespace roost::collective
