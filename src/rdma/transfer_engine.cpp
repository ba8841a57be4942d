#include "rdma/transfer_engine.hpp"

#include <algorithm>
#include <exception>
#include <thread>
#include <utility>

#include "base/text.hpp"

namespace roost::rdma {
namespace {

constexpr std::size_t channels_per_owner = 4;
constexpr std::size_t max_idle_channels = 256;
constexpr std::size_t owners_at_once = 16;

}  // namespace

TransferEngine::TransferEngine(net::Address address, net::Token token, Paths paths)
    : address_(std::move(address)), token_(std::move(token)), paths_(std::move(paths)) {}

TransferEngine::~TransferEngine() { loop_.stop(); }

Handle TransferEngine::expose(Bytes memory, bool writable) {
  std::unique_lock lock(mutex_);
  if (!exporter_) exporter_.emplace(loop_, address_, token_, paths_).start();
  Exporter& exporter = exporter_.value();
  lock.unlock();
  return exporter.expose(std::move(memory), writable);
}

Path TransferEngine::run(const std::vector<Transfer>& transfers, Duration timeout) {
  const WaitLimits limits{.deadline = Clock::now() + timeout};
  std::map<net::Address, std::vector<Transfer>> by_owner;
  for (const Transfer& each : transfers) by_owner[each.remote.address].push_back(each);

  std::mutex mutex;
  auto next = by_owner.begin();
  Path worst = Path::same_host;
  std::exception_ptr first_error;
  const auto work = [&] {
    std::unique_lock lock(mutex);
    while (next != by_owner.end() && !first_error) {
      const auto& owned = *next++;
      lock.unlock();
      Path path{};
      std::exception_ptr error;
      try {
        with_channel(owned.first, limits.deadline,
                     [&](Channel& channel) { path = channel.run(owned.second, limits); });
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      worst = std::max(worst, path);
      if (!first_error) first_error = error;
    }
  };
  {
    std::vector<std::jthread> helpers;
    while (helpers.size() + 1 < std::min(by_owner.size(), owners_at_once))
      helpers.emplace_back(work);
    work();
  }
  if (first_error) std::rethrow_exception(first_error);
  return worst;
}

void TransferEngine::drop(const Handle& handle, Duration timeout) {
  const WaitLimits limits{.deadline = Clock::now() + timeout};
  with_channel(handle.address, limits.deadline,
               [&](Channel& channel) { channel.drop(handle.key, limits); });
}

void TransferEngine::with_channel(const net::Address& owner, Time deadline,
                                  const std::function<void(Channel&)>& use) {
  std::unique_lock lock(mutex_);
  if (!returned_.wait_until(lock, deadline, [&] { return busy_[owner] < channels_per_owner; })) {
    throw Error(Fault::timeout,
                text("cannot use the buffer at {}: earlier transfers took all the time", owner));
  }
  ++busy_[owner];
  std::erase_if(idle_, [](const auto& entry) { return !entry.second->is_usable(); });
  std::unique_ptr<Channel> channel;
  const auto is_its = [&](const auto& entry) { return entry.first == owner; };
  if (const auto found = std::ranges::find_if(idle_, is_its); found != idle_.end()) {
    channel = std::move(found->second);
    idle_.erase(found);
  }
  lock.unlock();

  std::exception_ptr error;
  try {
    if (!channel) channel = std::make_unique<Channel>(loop_, owner, token_, paths_);
    use(*channel);
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  if (--busy_[owner] == 0) busy_.erase(owner);
  returned_.notify_all();
  if (error) std::rethrow_exception(error);
  idle_.emplace_front(owner, std::move(channel));
  if (idle_.size() > max_idle_channels) idle_.pop_back();
}

}  // namespace roost::rdma
