#pragma once

#include <condition_variable>
#include <csignal>
#include <deque>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>

#include "base/bytes.hpp"
#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/random.hpp"

// In a unity build GCC takes the suites for headers, and minds their fixtures' unnamed namespaces.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wsubobject-linkage"
#endif

namespace roost::test {

// From this program's folder. A path that is compiled in would keep ccache from serving other
// builds.
inline std::string program_at(const char* path) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / path;
}

// Only a failing test waits this long.
constexpr Duration patience = std::chrono::seconds(60);

// Carries values from the runtime's threads to the test's.
template <typename T>
class Inbox {
 public:
  void push(T value) {
    const std::scoped_lock lock(mutex_);
    values_.push_back(std::move(value));
    changed_.notify_all();
  }

  T pop() {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, patience, [&] { return !values_.empty(); })) {
      throw std::runtime_error("nothing arrived");
    }
    T value = std::move(values_.front());
    values_.pop_front();
    return value;
  }

  bool empty() {
    const std::scoped_lock lock(mutex_);
    return values_.empty();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<T> values_;
};

class TemporaryFolder {
 public:
  TemporaryFolder() { std::filesystem::create_directory(path_); }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_ =
      std::filesystem::temp_directory_path() / ("roost-test-" + std::to_string(random_id()));
};

template <typename Action>
bool fails_with(Fault kind, Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.kind() == kind;
  }
  return false;
}

inline bool contains(std::string_view whole, std::string_view part) {
  return whole.find(part) != std::string_view::npos;
}

inline Bytes pattern_of(std::size_t size) {
  Bytes bytes = Bytes::allocate(size);
  for (std::size_t i = 0; i < size; ++i) bytes.data()[i] = static_cast<std::byte>(i ^ (i >> 11U));
  return bytes;
}

// The signal reaches one thread, and the others run on until that has stopped them.
inline void freeze(pid_t pid) {
  ::kill(pid, SIGSTOP);
  const auto deadline = std::chrono::steady_clock::now() + patience;
  const std::string threads = "/proc/" + std::to_string(pid) + "/task";
  for (const auto& thread : std::filesystem::directory_iterator(threads)) {
    std::string status;
    while (std::getline(std::ifstream(thread.path() / "stat"), status) &&
           status.find(") T ") == std::string::npos) {
      if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("it did not stop");
      std::this_thread::yield();
    }
  }
}

}  // namespace roost::test
