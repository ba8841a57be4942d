#include "boost_test.hpp"

#define BOOST_TEST_MODULE roost
#define BOOST_TEST_NO_MAIN
#define BOOST_TEST_ALTERNATIVE_INIT_API
#include <boost/test/included/unit_test.hpp>

int roost::test::run_suites(int argc, char** argv) {
  return boost::unit_test::unit_test_main(init_unit_test, argc, argv);
}
