// NCCL and RCCL, over unix sockets. As between real GPUs, a rank whose peer has died waits until it
// is aborted. It takes only communicators that do not block, and refuses calls while one is busy.

#include <net/if.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <random>
#include <utility>

#include "base/environment.hpp"
#include "collective/nccl_api.hpp"
#include "machine.hpp"

using namespace roost::doubles;
using namespace roost::collective::api;

namespace {

constexpr int system_error = 2;
constexpr int invalid_usage = 5;

// Two ranks may share a GPU if they seem to be on different hosts.
int own_place() {
  const std::size_t host = std::hash<std::string_view>()(roost::variable("NCCL_HOSTID"));
  return visible_gpus().at(static_cast<std::size_t>(thread_gpus().back())) +
         static_cast<int>(host % 100'000'000 * 8);
}

bool has_interface() {
  const std::string wish(roost::variable("NCCL_SOCKET_IFNAME"));
  return !wish.starts_with('=') || ::if_nametoindex(wish.substr(1).c_str()) != 0;
}

struct Passage {
  std::uint64_t size = 0;
  std::byte* memory = nullptr;
  std::uint64_t head = 0;  // The size again, which goes first.
  std::size_t done = 0;
};

// By peer, and whether it is sent.
using Passages = std::map<std::pair<int, bool>, std::deque<Passage>>;

void pause_briefly() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }

class Comm {
 public:
  Comm(const UniqueId& id, int rank, int ranks)
      : id_(id.bytes.data()), rank_(rank), sockets_(static_cast<std::size_t>(ranks), -1) {
    helper_ = std::thread([this, gpu = own_place()] {
      const int failure = injected("setup", &is_aborted_);
      state = failure != 0 ? failure : connect(gpu);
    });
  }

  // It reaches the stream only after the call has returned.
  void launch(Passages passages, Queue& queue) {
    helper_.join();
    state = nccl_in_progress;
    helper_ = std::thread([this, passages = std::move(passages), &queue] {
      pause_briefly();
      ++running_;
      queue.add([this, passages]() mutable {
        run(passages);
        --running_;
      });
      int launching = nccl_in_progress;
      state.compare_exchange_strong(launching, nccl_success);
    });
  }

  void abort() {
    is_aborted_ = true;
    helper_.join();
    while (running_ > 0) pause_briefly();
    for (const int socket : sockets_) ::close(socket);
  }

  int ranks() const { return static_cast<int>(sockets_.size()); }
  bool has_peer(int peer) const { return peer != rank_ && std::cmp_less(peer, sockets_.size()); }

  std::atomic<int> state = nccl_in_progress;

 private:
  template <typename Call>
  bool at_rank(int socket, int rank, Call call) const {
    sockaddr_un address{AF_UNIX, {}};
    (id_ + std::to_string(rank)).copy(&address.sun_path[1], sizeof address.sun_path - 1);
    return call(socket, reinterpret_cast<sockaddr*>(&address), socklen_t{sizeof address}) == 0;
  }

  template <typename Condition>
  bool until(Condition condition) const {
    while (!is_aborted_ && !condition()) pause_briefly();
    return !is_aborted_;
  }

  int connect(int gpu) {
    const auto fresh = [] {
      return ::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    };
    const int door = sockets_.at(static_cast<std::size_t>(rank_)) = fresh();
    at_rank(door, rank_, ::bind);
    ::listen(door, 64);
    for (std::size_t peer = 0; peer < sockets_.size(); ++peer) {
      std::array<int, 2> card{rank_, gpu};
      int socket = -1;
      if (std::cmp_less(peer, rank_)) {
        socket = sockets_[peer] = fresh();
        until([&] { return at_rank(socket, static_cast<int>(peer), ::connect); });
        ::send(socket, card.data(), sizeof card, MSG_NOSIGNAL);
      } else if (std::cmp_greater(peer, rank_) && until([&] {
                   return (socket = ::accept4(door, nullptr, nullptr, SOCK_NONBLOCK)) >= 0;
                 }) &&
                 until([&] { return ::recv(socket, card.data(), sizeof card, 0) > 0; })) {
        sockets_.at(static_cast<std::size_t>(card[0])) = socket;
        if (card[1] == gpu) return invalid_usage;
      }
    }
    return nccl_success;
  }

  // False if nothing could be moved.
  bool advance(int peer, bool sends, std::deque<Passage>& passages) {
    if (passages.empty()) return false;
    Passage& next = passages.front();
    const bool in_head = next.done < sizeof next.head;
    std::byte* start = in_head ? reinterpret_cast<std::byte*>(&next.head) + next.done
                               : next.memory + (next.done - sizeof next.head);
    const std::size_t size = sizeof next.head + (in_head ? 0 : next.size) - next.done;
    const int socket = sockets_.at(static_cast<std::size_t>(peer));
    const ssize_t count =
        sends ? ::send(socket, start, size, MSG_NOSIGNAL) : ::recv(socket, start, size, 0);
    if (count <= 0) return false;
    next.done += static_cast<std::size_t>(count);
    if (next.done >= sizeof next.head && next.head != next.size)
      std::abort();  // The ranks disagree.
    if (next.done == sizeof next.head + next.size) passages.pop_front();
    return true;
  }

  void run(Passages& passages) {
    if (const int failure = injected("moves", &is_aborted_); failure != 0) {
      state = failure;
      until([] { return false; });
    }
    until([&] {
      for (auto& [way, queue] : passages) {
        while (!is_aborted_ && advance(way.first, way.second, queue)) {
        }
      }
      std::erase_if(passages, [](const auto& entry) { return entry.second.empty(); });
      return passages.empty();
    });
  }

  std::string id_;
  int rank_;
  std::vector<int> sockets_;
  std::atomic<bool> is_aborted_ = false;
  std::atomic<int> running_ = 0;
  std::thread helper_;
};

struct Group {
  Comm* comm = nullptr;
  Queue* queue = nullptr;
  Passages passages;
};

thread_local std::optional<Group> open_group;

int add_to_group(bool sends, const void* start, std::size_t size, int type, int peer, Handle handle,
                 Handle stream) {
  auto* comm = static_cast<Comm*>(handle);
  std::byte* memory = back_door(start, size);
  if (!open_group || memory == nullptr || type != nccl_bytes || comm->state != nccl_success ||
      !comm->has_peer(peer)) {
    return invalid_usage;
  }
  open_group->comm = comm;
  open_group->queue = &Queue::of(stream);
  open_group->passages[{peer, sends}].push_back({size, memory, size});
  return nccl_success;
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage, readability-non-const-parameter,
// *-inconsistent-declaration-*)
extern "C" {

#define ROOST_DECLARE_NCCL(name, parameters) int name parameters;
ROOST_NCCL_FUNCTIONS(ROOST_DECLARE_NCCL)

const char* ncclGetErrorString(int status) {
  return status == invalid_usage ? "invalid usage" : "unhandled system error";
}

const char* ncclGetLastError(Handle /*comm*/) { return ""; }

int ncclGetVersion(int* version) {
  *version = 22707;
  return nccl_success;
}

int ncclGetUniqueId(UniqueId* id) {
  std::random_device random;
  *id = {};
  ("roost-double-" + std::to_string(random()) + "-" + std::to_string(random()) + "-")
      .copy(id->bytes.data(), id->bytes.size());
  return has_interface() ? injected("ncclGetUniqueId") : system_error;
}

int ncclCommInitRankConfig(Handle* comm, int ranks, UniqueId id, int rank, Config* config) {
  if (config->magic != 0xcafebeef || config->blocking != 0 || thread_gpus().empty())
    return invalid_usage;
  if (const int failure = injected("ncclCommInitRankConfig"); failure != 0) return failure;
  *comm = new Comm(id, rank, ranks);
  return nccl_in_progress;
}

int ncclCommGetAsyncError(Handle comm, int* state) {
  *state = static_cast<Comm*>(comm)->state;
  return nccl_success;
}

int ncclCommCount(Handle comm, int* ranks) {
  *ranks = static_cast<Comm*>(comm)->ranks();
  return static_cast<Comm*>(comm)->state == nccl_success ? nccl_success : invalid_usage;
}

int ncclCommAbort(Handle comm) {
  injected("ncclCommAbort");
  static_cast<Comm*>(comm)->abort();
  delete static_cast<Comm*>(comm);
  return nccl_success;
}

int ncclGroupStart() {
  open_group.emplace();
  return nccl_success;
}

int ncclGroupEnd() {
  Group group = std::exchange(open_group, std::nullopt).value();
  if (group.comm == nullptr) return nccl_success;
  group.comm->launch(std::move(group.passages), *group.queue);
  return nccl_in_progress;
}

int ncclSend(const void* start, std::size_t size, int type, int peer, Handle comm, Handle stream) {
  return add_to_group(true, start, size, type, peer, comm, stream);
}

int ncclRecv(void* start, std::size_t size, int type, int peer, Handle comm, Handle stream) {
  return add_to_group(false, start, size, type, peer, comm, stream);
}
}
// NOLINTEND(misc-use-internal-linkage, readability-non-const-parameter,
// *-inconsistent-declaration-*)
