#define BOOST_TEST_MODULE roost
#include <boost/test/included/unit_test.hpp>
