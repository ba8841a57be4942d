#include "machine.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <numeric>
#include <sstream>

#include "base/environment.hpp"
#include "control.hpp"

namespace roost::doubles {
namespace {

using namespace std::chrono_literals;

struct Failure {
  int status = 0;
  int passing = 0;
  int failing = 0;
};

struct Machine {
  std::mutex mutex;
  std::map<std::string, Failure> failures;
  std::map<std::string, int> calls;
  std::vector<Queue*> queues;
  std::map<int, Queue*> default_queues;
  std::map<const std::byte*, Allocation> allocations;
  int file = ::memfd_create("gpu", MFD_CLOEXEC);
  std::int64_t file_size = 0;

  Machine() {
    const std::string wish(variable("ROOST_DOUBLE_FAIL"));
    const std::string bad(variable("ROOST_DOUBLE_BAD_GPU"));
    if (!bad.empty() && visible_gpus().at(0) != std::stoi(bad)) return;
    if (const std::size_t sign = wish.find('='); sign != std::string::npos) {
      failures[wish.substr(0, sign)] = {std::stoi(wish.substr(sign + 1)), 0, INT32_MAX};
    }
  }
};

Machine& machine() {
  static Machine& instance = *new Machine;
  return instance;
}

std::vector<int> narrowed(const std::vector<int>& gpus, const char* name) {
  if (std::getenv(name) == nullptr) return gpus;  // NOLINT(concurrency-mt-unsafe)
  std::vector<int> kept;
  std::istringstream list{std::string(variable(name))};
  for (std::size_t index = 0; list >> index && index < gpus.size(); list.ignore()) {
    kept.push_back(gpus[index]);
  }
  return kept;
}

std::byte* enter(const Allocation& allocation) {
  const std::scoped_lock lock(machine().mutex);
  machine().allocations[allocation.start] = allocation;
  return allocation.start;
}

std::byte* map_twice(int file, std::int64_t offset, std::size_t size, bool is_own) {
  const auto map = [&](int access) {
    return static_cast<std::byte*>(::mmap(nullptr, size, access, MAP_SHARED, file, offset));
  };
  constexpr int open = PROT_READ | PROT_WRITE;
  const int from_host = variable("ROOST_DOUBLE_PEER_MEMORY").empty() ? PROT_NONE : open;
  return enter({map(from_host), size, map(open), is_own ? offset : -1});
}

}  // namespace

bool is_hip() {
  static const bool answer = [] {
    Dl_info self{};
    ::dladdr(reinterpret_cast<void*>(&double_mend), &self);
    return std::string_view(self.dli_fname).find("libamdhip64") != std::string_view::npos;
  }();
  return answer;
}

const std::vector<int>& visible_gpus() {
  static const std::vector<int>& visible = *new std::vector([] {
    const std::string count(variable("ROOST_DOUBLE_GPUS"));
    std::vector<int> gpus(count.empty() ? 4 : std::stoul(count));
    std::iota(gpus.begin(), gpus.end(), 0);
    if (is_hip()) gpus = narrowed(gpus, "ROCR_VISIBLE_DEVICES");
    const bool heeds_hip = is_hip() && !variable("HIP_VISIBLE_DEVICES").empty();
    return narrowed(gpus, heeds_hip ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES");
  }());
  return visible;
}

std::vector<int>& thread_gpus() {
  thread_local std::vector<int> gpus(is_hip() ? 1 : 0);
  return gpus;
}

int injected(const std::string& function, const std::atomic<bool>* give_up) {
  std::unique_lock lock(machine().mutex);
  ++machine().calls[function];
  const auto entry = machine().failures.find(function);
  if (entry == machine().failures.end()) return 0;
  Failure& failure = entry->second;
  if (failure.passing-- > 0 || failure.failing-- <= 0) return 0;
  if (failure.status != double_hangs) return failure.status;
  while (machine().failures.contains(function) && (give_up == nullptr || !*give_up)) {
    lock.unlock();
    std::this_thread::sleep_for(1ms);
    lock.lock();
  }
  return 0;
}

Queue* Queue::make() {
  auto* queue = new Queue;
  std::thread(&Queue::work, queue).detach();
  const std::scoped_lock lock(machine().mutex);
  return machine().queues.emplace_back(queue);
}

Queue& Queue::of(void* stream) {
  if (stream != nullptr) return *static_cast<Queue*>(stream);
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  Queue*& queue = machine().default_queues[thread_gpus().empty() ? 0 : thread_gpus().back()];
  if (queue == nullptr) queue = make();
  return *queue;
}

void Queue::add(std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  waiting_.push_back(std::move(work));
  ++added_;
  changed_.notify_all();
}

std::uint64_t Queue::added() {
  const std::scoped_lock lock(mutex_);
  return added_;
}

void Queue::await(std::uint64_t count) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return done_ >= count; });
}

bool Queue::is_idle() {
  const std::scoped_lock lock(mutex_);
  return done_ == added_;
}

void Queue::close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  changed_.notify_all();
}

void Queue::work() {
  for (std::unique_lock lock(mutex_);; ++done_, changed_.notify_all()) {
    changed_.wait(lock, [&] { return !waiting_.empty() || is_closed_; });
    if (waiting_.empty()) return;
    const auto next = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    std::this_thread::sleep_for(100us);
    next();
    lock.lock();
  }
}

int memory_file() { return machine().file; }

std::byte* allocate_on_gpu(std::size_t size) {
  const auto page = static_cast<std::size_t>(::getpagesize());
  size = (size + page - 1) / page * page;
  std::unique_lock lock(machine().mutex);
  const std::int64_t offset = machine().file_size;
  machine().file_size += static_cast<std::int64_t>(size);
  if (::ftruncate(machine().file, machine().file_size) != 0) return nullptr;
  lock.unlock();
  return map_twice(machine().file, offset, size, true);
}

std::byte* allocate_pinned(std::size_t size) {
  void* start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return enter({static_cast<std::byte*>(start), size});
}

std::byte* map_from(const SharedRange& range) {
  const std::string path =
      "/proc/" + std::to_string(range.pid) + "/fd/" + std::to_string(range.file);
  const int file = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return nullptr;
  std::byte* start = map_twice(file, range.offset, range.size, false);
  ::close(file);
  return start;
}

bool release(void* start) {
  const std::scoped_lock lock(machine().mutex);
  const auto entry = machine().allocations.extract(static_cast<std::byte*>(start));
  if (!entry) return false;
  const Allocation& gone = entry.mapped();
  ::munmap(gone.start, gone.size);
  if (gone.back_door != nullptr) ::munmap(gone.back_door, gone.size);
  if (gone.offset >= 0) {
    ::fallocate(machine().file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, gone.offset,
                static_cast<off_t>(gone.size));
  }
  return true;
}

std::optional<Allocation> allocation_of(const void* start, std::size_t size) {
  const auto* first = static_cast<const std::byte*>(start);
  const std::scoped_lock lock(machine().mutex);
  const auto after = machine().allocations.upper_bound(first);
  if (after == machine().allocations.begin()) return std::nullopt;
  const Allocation& before = std::prev(after)->second;
  return first + size <= before.start + before.size ? std::optional(before) : std::nullopt;
}

std::byte* back_door(const void* start, std::size_t size) {
  const auto allocation = allocation_of(start, size);
  if (!allocation || allocation->back_door == nullptr) return nullptr;
  return allocation->back_door + (static_cast<const std::byte*>(start) - allocation->start);
}

}  // namespace roost::doubles

using namespace roost::doubles;

void double_fail(const char* function, int status, int passing, int failing) {
  const std::scoped_lock lock(machine().mutex);
  machine().failures[function] = {status, passing, failing};
}

void double_mend() {
  const std::scoped_lock lock(machine().mutex);
  machine().failures.clear();
}

int double_calls(const char* function) {
  const std::scoped_lock lock(machine().mutex);
  return machine().calls[function];
}

void double_enqueue(void* stream, void (*work)(void*), void* argument) {
  Queue::of(stream).add([=] { work(argument); });
}

void* double_back_door(const void* address) { return back_door(address, 1); }
