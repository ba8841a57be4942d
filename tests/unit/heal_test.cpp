// Donors and a learner's intake, on real threads and sockets.

#include <boost/test/unit_test.hpp>

#include "heal/donor.hpp"
#include "heal/intake.hpp"
#include "net/codec.hpp"
#include "support.hpp"

namespace roost::test::of_heal {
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

void ignore(const net::LinkPtr& /*unused*/, const net::Frame& /*unused*/) {}

struct School {
  School() {
    intake.start();
    exporter.start();
    bystander.start();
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

  net::LinkPtr dial_intake() {
    return net::Link::dial(loop, intake.address(), token, {.on_frame = ignore});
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
  Inbox<Fault> hang_ups;
  net::Listener bystander{
      loop,
      net::any_loopback_port(),
      token,
      {ignore, [this](const net::LinkPtr&, const Error& error) { hang_ups.push(error.kind()); }}};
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
  const Bytes stripe = pattern_of(64);
  const Notice notice{
      lesson.id, 0, 1, {}, {64}, exporter.expose(stripe), checksum_of({}, stripe) ^ 1U};
  dial_intake()->send({net::encode(notice), {}});
  BOOST_CHECK(fails_with(Fault::protocol, [&] { next(); }));
}

BOOST_AUTO_TEST_CASE(a_full_buffer_ends_the_lesson_but_for_its_first_update) {
  const auto link = dial_intake();
  link->send(
      {net::encode(Notice{lesson.id, 0, 1, {}, {}, exporter.expose({}), checksum_of({}, {})}), {}});
  // The updates are empty, so all that their owner sees is the end of the reading.
  for (std::uint64_t round = 1; !Backlog{round - 1, 0}.is_over(); ++round) {
    const Notice notice{lesson.id,          0, 1, {round, 0}, {}, {bystander.address()},
                        checksum_of({}, {})};
    if (Backlog{round, 0}.is_over()) BOOST_CHECK(crowded.pop());
    link->send({net::encode(notice), {}});
  }
  hang_ups.pop();
  BOOST_CHECK(next().state.round == 0);
  BOOST_CHECK(next().state.round == 1);
  BOOST_CHECK_THROW(next(), FellBehind);
}

BOOST_AUTO_TEST_CASE(a_donor_hangs_up_on_a_learner_that_does_not_read) {
  lesson.intakes = {bystander.address()};
  offer({shipment_of(0, {1})});
  std::uint64_t round = 0;
  while (round < 10'000 && donors[0].is_teaching()) donors[0].publish({{++round, 0}, {}, {}});
  BOOST_CHECK(Backlog{round - 1}.is_over() && !Backlog{round - 2}.is_over());
}

BOOST_AUTO_TEST_CASE(a_donor_that_cannot_dial_says_so) {
  lesson.intakes = {net::fresh_unix_address()};
  offer({shipment_of(0, {1})});
  BOOST_CHECK(undelivered.pop() == lesson.id && !donors[0].is_teaching());
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_heal
