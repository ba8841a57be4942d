#define BOOST_TEST_MODULE roost
#define BOOST_TEST_NO_MAIN
#define BOOST_TEST_ALTERNATIVE_INIT_API
#include <boost/test/included/unit_test.hpp>

#include "roost/program.hpp"

// TSan sees neither the C library's lock on the storage of ended threads, nor the C++ library's
// count of who holds an exception.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:_dl_deallocate_tls\nrace:exception_ptr::_M_release\nrace:__cxa_end_catch\n";
}

// This program is also the procs and the host agent of api_test.
int main(int argc, char** argv) {
  return roost::run(argc, argv,
                    [&] { return boost::unit_test::unit_test_main(init_unit_test, argc, argv); });
}
