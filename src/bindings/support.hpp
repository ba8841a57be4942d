#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <string_view>
#include <vector>

#include "base/bytes.hpp"
#include "base/clock.hpp"
#include "quorum/view.hpp"

namespace roost::bindings {

namespace nb = nanobind;

void bind_mesh(nb::module_& module);
void bind_bodies(nb::module_& module);
void bind_packing(nb::module_& module);
void bind_messages(nb::module_& module);
void bind_actor(nb::module_& module);
void bind_host(nb::module_& module);
void bind_device(nb::module_& module);
void bind_rdma(nb::module_& module);
void bind_all_reduce_group(nb::module_& module);
void bind_lighthouse(nb::module_& module);
void bind_vectors(nb::module_& module);
void bind_training(nb::module_& module);

using SettingPairs = std::vector<std::pair<std::string, std::string>>;
std::vector<quorum::Setting> settings_from(const SettingPairs& pairs);

// Like nb::gil_scoped_release, but safe in daemon threads. Before Python 3.14, one that asks for
// the GIL during interpreter exit is unwound, which would abort the process. It is parked instead.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) ::pause();
    }
  }

 private:
  PyThreadState* state_;
};

using ReleaseGil = nb::call_guard<WithoutGil>;

inline Duration to_duration(double seconds) {
  constexpr double a_century = 3e9;
  const std::chrono::duration<double> bounded(std::clamp(seconds, 0.0, a_century));
  return std::chrono::duration_cast<Duration>(bounded);
}

template <typename T, typename Convert>
auto convert_each(const std::vector<T>& values, Convert convert) {
  std::vector<std::remove_cvref_t<std::invoke_result_t<Convert, const T&>>> converted;
  converted.reserve(values.size());
  for (const T& value : values) converted.push_back(std::invoke(convert, value));
  return converted;
}

inline std::string_view chars_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes to_python(std::string_view chars) { return nb::bytes(chars.data(), chars.size()); }

}  // namespace roost::bindings
