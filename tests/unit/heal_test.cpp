// Donors and a learner's intake, on real threads and sockets.

#include <boost/test/unit_test.hpp>

#include "heal/donor.hpp"
#include "heal/intake.hpp"
#include "net/codec.hpp"
#include "support.hpp"

namespace roost::test {
namespace {

using namespace heal;

Shipment shipment_of(std::uint64_t round, std::initializer_list<std::size_t> sizes) {
  Shipment shipment{{round, 0}, Bytes::copy_of(std::to_string(round)), {}};
  for (const std::size_t size : sizes)
    shipment.parts.push_back(pattern_of(size + round).slice(round, size));
  return shipment;
}

bool same(const Shipment& one, const Shipment& other) {
  return one.state == other.state && one.head.chars() == other.head.chars() &&
         std::ranges::equal(one.parts, other.parts, {}, &Bytes::chars, &Bytes::chars);
}

struct School {
  School() {
    intake.start();
    intake.keep_only({lesson.id});
  }
  School(const School&) = delete;
  School& operator=(const School&) = delete;
  ~School() { loop.stop(); }

  // One donor for each snapshot.
  void offer(const std::vector<Shipment>& snapshots) {
    for (std::uint32_t replica = 0; replica < snapshots.size(); ++replica)
      lesson.donors.push_back({replica, 1});
    for (const quorum::MemberId& id : lesson.donors) {
      Donor& donor = donors.emplace_back(
          loop, net::any_loopback_port(), token, id, 0,
          [this](const quorum::Undelivered& failure) { undelivered.push(failure.lesson); });
      donor.start();
      donor.keep_only({lesson.id});
      donor.offer({lesson}, snapshots[id.replica]);
    }
  }

  Shipment next() { return intake.next(lesson.id, patience).value(); }

  net::EventLoop loop{"test"};
  net::Token token = net::Token::generate();
  Inbox<bool> crowded;
  Inbox<std::uint64_t> undelivered;
  Intake intake{loop, net::any_loopback_port(), token, [this] { crowded.push(true); }};
  quorum::Lesson lesson{1, {9, 1}, {intake.address()}, {}};
  std::deque<Donor> donors;
  rdma::Exporter exporter{loop, net::any_loopback_port(), token};
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(heal_test, School)

BOOST_AUTO_TEST_CASE(stripes_add_up_to_the_snapshot_and_then_to_each_update) {
  const Shipment snapshot = shipment_of(5, {3, 0, 5'000'001, 64, 70});
  const std::vector updates{shipment_of(6, {1}), shipment_of(7, {0}), shipment_of(8, {100'000})};
  offer({snapshot, snapshot, snapshot});
  for (Donor& donor : donors) {
    for (const Shipment& update : updates) donor.publish(update);
  }
  BOOST_CHECK(same(next(), snapshot));
  for (const Shipment& update : updates) BOOST_CHECK(same(next(), update));
  donors[1].keep_only({});
  BOOST_CHECK(fails_with(Fault::disconnected, [&] { next(); }));
  intake.keep_only({});
  BOOST_CHECK(!intake.next(lesson.id, patience));
}

BOOST_AUTO_TEST_CASE(stripes_of_different_states_are_refused) {
  offer({shipment_of(1, {1000}), shipment_of(2, {1000})});
  BOOST_CHECK(fails_with(Fault::protocol, [&] { next(); }));
}

BOOST_AUTO_TEST_CASE(a_stripe_with_the_wrong_checksum_is_refused) {
  exporter.start();
  const Bytes stripe = pattern_of(64);
  const Notice notice{
      lesson.id, 0, 1, {}, {64}, exporter.expose(stripe), checksum_of({}, stripe) ^ 1U};
  net::Link::dial(loop, intake.address(), token, {})->send({net::encode(notice), {}});
  BOOST_CHECK(fails_with(Fault::protocol, [&] { next(); }));
}

BOOST_AUTO_TEST_CASE(a_full_buffer_ends_the_lesson_but_for_its_first_update) {
  offer({shipment_of(0, {1})});
  next();
  std::uint64_t round = 0;
  while (!Backlog{round, 0}.is_over(2)) donors[0].publish(shipment_of(++round, {1}));
  BOOST_CHECK(crowded.pop());
  // The donor hangs up only once the learner has stopped reading.
  for (const Time end = Clock::now() + patience; donors[0].is_teaching() && Clock::now() < end;) {
    donors[0].publish({{++round, 0}, {}, {}});
    if (round % 16 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  BOOST_CHECK(!donors[0].is_teaching() && next().state.round == 1);
  BOOST_CHECK_THROW(next(), FellBehind);
}

BOOST_AUTO_TEST_CASE(a_donor_that_cannot_dial_says_so) {
  lesson.intakes = {net::fresh_unix_address()};
  offer({shipment_of(0, {1})});
  BOOST_CHECK(undelivered.pop() == lesson.id && !donors[0].is_teaching());
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test
