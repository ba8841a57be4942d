#include "host/spawn/liveness_locks.hpp"

#include <sys/mman.h>

#include <cerrno>
#include <ctime>
#include <thread>

#include "base/error.hpp"

namespace roost::host {
namespace {

constexpr std::size_t table_size = LivenessLocks::count * sizeof(pthread_mutex_t);

Fd create_table() {
  Fd memory = Fd::checked(::memfd_create("roost-liveness", MFD_CLOEXEC), "create shared memory");
  if (::ftruncate(memory.get(), table_size) != 0) throw system_error("size shared memory");
  return memory;
}

pthread_mutex_t* map_table(const Fd& memory) {
  void* table = ::mmap(nullptr, table_size, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (table == MAP_FAILED) throw system_error("map shared memory");
  return static_cast<pthread_mutex_t*>(table);
}

void make_fresh(pthread_mutex_t& mutex) {
  // Clear it first, since without robust futexes the calls below may fail and leave it as it was.
  mutex = {};
  pthread_mutexattr_t attributes;
  ::pthread_mutexattr_init(&attributes);
  ::pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  ::pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  ::pthread_mutex_init(&mutex, &attributes);
  ::pthread_mutexattr_destroy(&attributes);
}

}  // namespace

bool LivenessLocks::work() {
  static const bool answer = [] {
    static pthread_mutex_t mutex;
    make_fresh(mutex);
    std::thread([] { ::pthread_mutex_lock(&mutex); }).join();
    if (::pthread_mutex_trylock(&mutex) != EOWNERDEAD) return false;
    ::pthread_mutex_unlock(&mutex);
    return true;
  }();
  return answer;
}

LivenessLocks::LivenessLocks() : memory_(create_table()), mutexes_(map_table(memory_)) {}

void LivenessLocks::reset(std::uint32_t index) { make_fresh(mutexes_[index]); }

// The mutex stays locked until the waiting thread ends.
bool LivenessLocks::wait_for_death(std::uint32_t index, const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    timespec deadline{};
    ::clock_gettime(CLOCK_REALTIME, &deadline);
    ++deadline.tv_sec;
    const int result = ::pthread_mutex_timedlock(&mutexes_[index], &deadline);
    if (result != ETIMEDOUT) return result == EOWNERDEAD;
  }
  return false;
}

void LivenessLocks::hold_for_life(const Fd& memory, std::uint32_t index) {
  ROOST_ASSERT(index < count);
  ::pthread_mutex_lock(&map_table(memory)[index]);
}

}  // namespace roost::host
