#include "roost/program.hpp"
#include "tools/boost_test.hpp"

// TSan sees neither the C library's lock on the storage of ended threads, nor the C++ library's
// count of who holds an exception.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:_dl_deallocate_tls\nrace:exception_ptr::_M_release\nrace:__cxa_end_catch\n";
}

// This program is also the procs and the host agent of api_test.
int main(int argc, char** argv) {
  return roost::run(argc, argv, [&] { return roost::test::run_suites(argc, argv); });
}
