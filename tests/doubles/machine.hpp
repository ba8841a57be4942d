#pragma once

// The GPUs of the double: ROOST_DOUBLE_GPUS of them, or 4. Their memory crashes a host that touches
// it, unless ROOST_DOUBLE_PEER_MEMORY is set, and their streams work on threads and a little late.
// ROOST_DOUBLE_FAIL=FUNCTION=STATUS makes a function fail from the start: in all processes, or in
// those whose first GPU is ROOST_DOUBLE_BAD_GPU.

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace roost::doubles {

constexpr std::size_t memory_of_a_gpu = std::size_t{8} << 30U;

constexpr int invalid_value = 1;
constexpr int out_of_memory = 2;
constexpr int not_initialised = 3;
constexpr int invalid_context = 201;

bool is_hip();
// The machine's numbers of those that the variables leave visible.
const std::vector<int>& visible_gpus();
// The calling thread's GPUs, the current one last.
std::vector<int>& thread_gpus();

// Counts the call, and gives the status that was asked for. `give_up` ends a hang.
int injected(const std::string& function, const std::atomic<bool>* give_up = nullptr);

class Queue {
 public:
  // Null is the current GPU's default stream.
  static Queue& of(void* stream);
  static Queue* make();

  void add(std::function<void()> work);
  std::uint64_t added();
  void await(std::uint64_t count);
  bool is_idle();
  // Its thread ends. It may still be waited for.
  void close();

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> waiting_;
  std::uint64_t added_ = 0;
  std::uint64_t done_ = 0;
  bool is_closed_ = false;
};

struct Allocation {
  std::byte* start = nullptr;
  std::size_t size = 0;
  std::byte* back_door = nullptr;  // Null for pinned memory.
  std::int64_t offset = -1;        // In this process's file, unless it is another's.
};

// Where another process finds an allocation.
struct SharedRange {
  int pid = 0;
  int file = 0;
  std::int64_t offset = 0;
  std::size_t size = 0;
};

int memory_file();
std::byte* allocate_on_gpu(std::size_t size);
std::byte* allocate_pinned(std::size_t size);
std::byte* map_from(const SharedRange& range);
bool release(void* start);
// The one that holds all of that range.
std::optional<Allocation> allocation_of(const void* start, std::size_t size = 1);
// Null unless all of it is on a GPU.
std::byte* back_door(const void* start, std::size_t size);

}  // namespace roost::doubles
