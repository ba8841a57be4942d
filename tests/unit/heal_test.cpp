// Donors and a learner's receiver, on real threads and sockets.

#include <boost/test/unit_test.hpp>

#include "heal/donor.hpp"
#include "heal/receiver.hpp"
#include "net/codec.hpp"
#include "support.hpp"

namespace roost::test::of_heal {
namespace {

using namespace heal;

Payload payload_of(std::uint64_t round, std::initializer_list<std::size_t> sizes) {
  Payload payload{{round, 0}, Bytes::copy_of(std::to_string(round)), {}};
  for (const std::size_t size : sizes)
    payload.parts.push_back(pattern_of(size + round).slice(round, size));
  return payload;
}

bool same(const Payload& one, const Payload& other) {
  return one.state == other.state && one.head.chars() == other.head.chars() &&
         std::ranges::equal(one.parts, other.parts, {}, &Bytes::chars, &Bytes::chars);
}

void ignore(const net::LinkPtr& /*unused*/, const net::Frame& /*unused*/) {}

struct Transfers {
  Transfers() {
    receiver.start();
    exporter.start();
    bystander.start();
    receiver.keep_only({transfer.id});
  }
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;
  ~Transfers() { loop.stop(); }

  // Makes one donor for each snapshot.
  void send_snapshot(const std::vector<Payload>& snapshots) {
    for (std::uint32_t replica = 0; replica < snapshots.size(); ++replica)
      transfer.donors.push_back({replica, 1});
    for (const quorum::MemberId& id : transfer.donors) {
      Donor& donor = donors.emplace_back(loop, net::any_loopback_port(), token, id, 0,
                                         [this](const quorum::TransferFailure& failure) {
                                           failed_transfers.push(failure.transfer);
                                         });
      donor.start();
      donor.keep_only({transfer.id});
      donor.send_snapshot({transfer}, snapshots[id.replica]);
    }
  }

  net::LinkPtr dial_receiver() {
    return net::Link::dial(loop, receiver.address(), token, {.on_frame = ignore});
  }
  Payload next() { return receiver.next(transfer.id, patience).value(); }

  net::EventLoop loop{"test"};
  net::Token token = net::Token::generate();
  Inbox<bool> backlogged;
  Inbox<std::uint64_t> failed_transfers;
  Receiver receiver{loop, net::any_loopback_port(), token, [this] { backlogged.push(true); }};
  quorum::StateTransfer transfer{1, {9, 1}, {receiver.address()}, {}};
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

BOOST_FIXTURE_TEST_SUITE(heal_test, Transfers)

BOOST_AUTO_TEST_CASE(stripes_add_up_to_the_snapshot_and_then_to_each_update) {
  const Payload snapshot = payload_of(5, {3, 0, 5'000'001, 64, 70});
  const std::vector updates{payload_of(6, {1}), payload_of(7, {0}), payload_of(8, {100'000})};
  send_snapshot({snapshot, snapshot, snapshot});
  for (Donor& donor : donors) {
    for (const Payload& update : updates) donor.publish(update);
  }
  BOOST_CHECK(same(next(), snapshot));
  for (const Payload& update : updates) BOOST_CHECK(same(next(), update));
  donors[1].keep_only({});
  BOOST_CHECK(fails_with(Fault::disconnected, [&] { next(); }));
  receiver.keep_only({});
  BOOST_CHECK(!receiver.next(transfer.id, patience));
}

BOOST_AUTO_TEST_CASE(stripes_of_different_states_are_refused) {
  send_snapshot({payload_of(1, {1000}), payload_of(2, {1000})});
  BOOST_CHECK(fails_with(Fault::protocol, [&] { next(); }));
}

BOOST_AUTO_TEST_CASE(a_stripe_with_the_wrong_checksum_is_refused) {
  const Bytes stripe = pattern_of(64);
  const StripeReady ready{
      transfer.id, 0, 1, {}, {64}, exporter.expose(stripe), checksum_of({}, stripe) ^ 1U};
  dial_receiver()->send({net::encode(ready), {}});
  BOOST_CHECK(fails_with(Fault::protocol, [&] { next(); }));
}

BOOST_AUTO_TEST_CASE(a_full_buffer_ends_the_transfer_but_for_its_first_update) {
  const auto link = dial_receiver();
  link->send({net::encode(
                  StripeReady{transfer.id, 0, 1, {}, {}, exporter.expose({}), checksum_of({}, {})}),
              {}});
  // The updates are empty, so all that their owner sees is the end of the reading.
  for (std::uint64_t round = 1; !Backlog{round - 1, 0}.is_over(); ++round) {
    const StripeReady ready{transfer.id,        0, 1, {round, 0}, {}, {bystander.address()},
                            checksum_of({}, {})};
    if (Backlog{round, 0}.is_over()) BOOST_CHECK(backlogged.pop());
    link->send({net::encode(ready), {}});
  }
  hang_ups.pop();
  BOOST_CHECK(next().state.round == 0);
  BOOST_CHECK(next().state.round == 1);
  BOOST_CHECK_THROW(next(), FellBehind);
}

BOOST_AUTO_TEST_CASE(a_snapshot_that_is_dropped_for_unread_updates_counts_as_an_overflow) {
  const auto link = dial_receiver();
  const rdma::Handle dropped = exporter.expose(pattern_of(64));
  exporter.withdraw(dropped.key);
  // Nothing can be read until the second donor has announced its stripe.
  for (std::uint64_t round = 0; round < 6; ++round) {
    const std::uint64_t size = round == 0 ? 128 : 1U << 30U;
    link->send({net::encode(StripeReady{transfer.id, 0, 2, {round, 0}, {size}, dropped}), {}});
  }
  link->send({net::encode(StripeReady{transfer.id, 1, 2, {}, {128}, dropped}), {}});
  BOOST_CHECK(backlogged.pop());
  BOOST_CHECK_THROW(next(), FellBehind);
}

BOOST_AUTO_TEST_CASE(updates_may_wait_up_to_the_size_of_the_snapshot) {
  const Payload snapshot = payload_of(0, {320U << 20U});
  const Payload update = payload_of(1, {20U << 20U});
  constexpr std::size_t count = 15;
  BOOST_REQUIRE((Backlog{count, count * update.parts[0].size()}.is_over()));
  send_snapshot({snapshot});
  for (std::size_t sent = 0; sent < count; ++sent) donors[0].publish(update);
  BOOST_CHECK(backlogged.pop());
  BOOST_CHECK(same(next(), snapshot));
  for (std::size_t taken = 0; taken < count; ++taken) BOOST_CHECK(same(next(), update));
}

BOOST_AUTO_TEST_CASE(an_overflow_does_not_hide_a_wrong_checksum) {
  const auto link = dial_receiver();
  const rdma::Handle stripe = exporter.expose(pattern_of(64));
  for (std::uint64_t round = 0; round < 6; ++round) {
    const std::uint64_t size = round == 0 ? 128 : 1U << 30U;
    link->send({net::encode(StripeReady{transfer.id, 0, 2, {round, 0}, {size}, stripe}), {}});
  }
  link->send({net::encode(StripeReady{transfer.id, 1, 2, {}, {128}, stripe}), {}});
  BOOST_CHECK(fails_with(Fault::protocol, [&] { next(); }));
}

BOOST_AUTO_TEST_CASE(a_donor_hangs_up_on_a_learner_that_does_not_read) {
  transfer.heal_addresses = {bystander.address()};
  send_snapshot({payload_of(0, {1})});
  std::uint64_t round = 0;
  while (round < 10'000 && donors[0].is_donating()) donors[0].publish({{++round, 0}, {}, {}});
  BOOST_CHECK(Backlog{round - 1}.is_over() && !Backlog{round - 2}.is_over());
}

BOOST_AUTO_TEST_CASE(a_donor_that_cannot_dial_says_so) {
  transfer.heal_addresses = {net::fresh_unix_address()};
  send_snapshot({payload_of(0, {1})});
  BOOST_CHECK(failed_transfers.pop() == transfer.id && !donors[0].is_donating());
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_heal
