#pragma once

// With ROOST_TEST_GPUS set, the suites that include this put their memory on GPUs: the machine's
// own, or those of tests/doubles.

#include <boost/test/unit_test.hpp>
#include <future>

#include "../doubles/control.hpp"
#include "base/environment.hpp"
#include "device/driver.hpp"

namespace roost::test {

inline bool uses_gpus() { return !variable("ROOST_TEST_GPUS").empty(); }

// A GPU of its own for each number, as far as there are enough.
inline std::optional<int> place(std::size_t number = 0) {
  if (!uses_gpus()) return std::nullopt;
  device::Driver::get();
  return static_cast<int>(number % device::survey().gpus.size());
}

inline Bytes placed(const Bytes& bytes, std::optional<int> gpu = place()) {
  Bytes twin = device::at(gpu).allocate(bytes.size());
  device::copy(twin, bytes);
  return twin;
}

// Null unless the driver is the double.
template <typename Function>
Function* from_double(const char* name) {
  Function* function = nullptr;
  if (!place()) return function;
  const bool is_cuda = device::survey().platform == device::Platform::cuda;
  Library::loaded(is_cuda ? "libcuda" : "libamdhip64").value().find(function, name);
  return function;
}

#define ROOST_DOUBLE(name) from_double<decltype(name)>(#name)

inline bool has_double() { return ROOST_DOUBLE(double_mend) != nullptr; }

inline boost::unit_test::precondition with_gpus() {
  return boost::unit_test::precondition([](auto) { return uses_gpus(); });
}

inline boost::unit_test::precondition with_double() {
  return boost::unit_test::precondition([](auto) { return has_double(); });
}

// For its scope.
class Failing {
 public:
  Failing(const char* function, int status, int passing = 0, int failing = INT32_MAX) {
    ROOST_DOUBLE(double_fail)(function, status, passing, failing);
  }
  Failing(const Failing&) = delete;
  Failing& operator=(const Failing&) = delete;
  ~Failing() { mend_(); }

 private:
  decltype(&double_mend) mend_ = ROOST_DOUBLE(double_mend);
};

// Counts from its making on.
class Calls {
 public:
  explicit Calls(const char* function) : function_(function), before_(total()) {}
  int count() const { return total() - before_; }

 private:
  int total() const { return has_double() ? ROOST_DOUBLE(double_calls)(function_) : 0; }

  const char* function_;
  int before_;
};

// Holds a stream of the double up, as a long kernel would, until it is opened.
class Gate {
 public:
  explicit Gate(device::Stream& stream) {
    const auto wait = [](void* opened) {
      const std::unique_ptr<std::future<void>> owned(static_cast<std::future<void>*>(opened));
      owned->wait();
    };
    ROOST_DOUBLE(double_enqueue)(reinterpret_cast<void*>(stream.id()),  // NOLINT(*-no-int-to-ptr)
                                 wait, new std::future(opened_.get_future()));
  }
  void open() { opened_.set_value(); }

 private:
  std::promise<void> opened_;
};

}  // namespace roost::test
