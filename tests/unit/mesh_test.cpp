#include <boost/test/unit_test.hpp>

#include "roost/region.hpp"
#include "support.hpp"

namespace roost::test::of_mesh {

using mesh::Region;
using Ranks = std::vector<std::uint32_t>;

BOOST_AUTO_TEST_SUITE(mesh_test)

BOOST_AUTO_TEST_CASE(slices_compose) {
  const Region whole = Region::whole({"hosts", "gpus"}, {3, 4});
  BOOST_CHECK(whole.select("hosts", 1).ranks() == Ranks({4, 5, 6, 7}));
  BOOST_CHECK(whole.select("gpus", 3).ranks() == Ranks({3, 7, 11}));
  const Region odd = whole.narrow("gpus", 1, 4, 2).narrow("hosts", 0, 3, 2);
  BOOST_CHECK(odd.ranks() == Ranks({1, 3, 9, 11}));
  BOOST_CHECK(odd.coordinates(2) == Ranks({1, 0}));
  BOOST_CHECK(odd.select("hosts", 1).select("gpus", 1).ranks() == Ranks({11}));
  BOOST_CHECK(Region().ranks() == Ranks({0}));
}

BOOST_AUTO_TEST_CASE(impossible_shapes_are_refused) {
  const auto refused = [](auto action) { return fails_with(Fault::invalid_argument, action); };
  const Region whole = Region::whole({"a"}, {4});
  BOOST_CHECK(refused([] { Region::whole({"a", "a"}, {2, 2}); }));
  BOOST_CHECK(refused([] { Region::whole({"a"}, {0}); }));
  BOOST_CHECK(refused([] { Region::whole({"a", "b"}, {1 << 20, 1 << 20}); }));
  BOOST_CHECK(refused([&] { whole.select("b", 0); }));
  BOOST_CHECK(refused([&] { whole.select("a", 4); }));
  BOOST_CHECK(refused([&] { whole.narrow("a", 2, 2, 1); }));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_mesh
