#define BOOST_TEST_MODULE roost
#define BOOST_TEST_NO_MAIN
#define BOOST_TEST_ALTERNATIVE_INIT_API
#include <boost/test/included/unit_test.hpp>

#include "roost/program.hpp"

// This program is also the procs and the host agent of api_test.
int main(int argc, char** argv) {
  return roost::run(argc, argv,
                    [&] { return boost::unit_test::unit_test_main(init_unit_test, argc, argv); });
}
