#include <sys/stat.h>

#include <boost/test/unit_test.hpp>

#include "net/codec.hpp"
#include "net/frame.hpp"
#include "net/protocol/flow.hpp"
#include "net/protocol/handshake.hpp"
#include "net/protocol/reliable_stream.hpp"
#include "net/shared_memory.hpp"
#include "quorum/messages.hpp"
#include "support.hpp"

namespace roost::test::of_wire {
namespace {

using namespace net;

quorum::Directive full_directive() {
  const quorum::Voter voter{{1, 2}, "name", {{9, "tcp://127.0.0.1:1", "", ""}}, 3, 4, {{0, 4}}};
  const quorum::View view{
      .epoch = 7, .voters = {voter}, .config = {.shares = 4, .settings = {{"seed", "1"}}}};
  const quorum::StateTransfer transfer{8, {3, 1}, {"receiver"}, {voter.member}};
  return {1,
          2,
          3,
          4,
          quorum::JobStatus{7,
                            {5, 6},
                            {std::make_shared<const quorum::ViewUpdate>(view, 3)},
                            std::make_shared<const quorum::View>(view),
                            {transfer}},
          quorum::Dismissal{quorum::Reason::hung, "why"}};
}

std::vector<Frame> decode_in_pieces(std::string_view stream, std::size_t piece_size) {
  FrameDecoder decoder;
  std::vector<Frame> frames;
  for (std::size_t offset = 0; offset < stream.size(); offset += piece_size) {
    for (auto piece = stream.substr(offset, piece_size); !piece.empty();) {
      if (auto frame = decoder.feed(piece)) frames.push_back(std::move(*frame));
    }
  }
  return frames;
}

void pass_bytewise(Handshake& from, Handshake& to) {
  for (const char byte : from.take_output()) {
    std::string_view input(&byte, 1);
    to.feed(input);
  }
}

std::string nonce(char filler) {
  std::string bytes(Handshake::nonce_size, filler);
  return bytes;
}

}  // namespace

BOOST_AUTO_TEST_SUITE(wire_test)

BOOST_AUTO_TEST_CASE(a_message_survives_the_codec) {
  const std::string bytes = encode(full_directive());
  const auto copy = decode<quorum::Directive>(bytes);
  BOOST_CHECK(copy.status.value().view->voters.at(0).ranks.at(0).address == "tcp://127.0.0.1:1");
  BOOST_CHECK(copy.dismissal.value().reason == quorum::Reason::hung);
  BOOST_CHECK(encode(copy) == bytes);
}

BOOST_AUTO_TEST_CASE(a_damaged_message_is_refused_or_read_as_what_it_says) {
  const std::string bytes = encode(full_directive());
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    BOOST_CHECK(
        fails_with(Fault::protocol, [&] { decode<quorum::Directive>(bytes.substr(0, size)); }));
    std::string flipped = bytes;
    flipped[size] = '\xff';
    std::string again;
    const bool refused =
        fails_with(Fault::protocol, [&] { again = encode(decode<quorum::Directive>(flipped)); });
    BOOST_CHECK(refused || again == flipped);
  }
  BOOST_CHECK(fails_with(Fault::protocol, [&] { decode<quorum::Directive>(bytes + "x"); }));
}

BOOST_AUTO_TEST_CASE(frames_are_found_however_the_stream_is_cut) {
  const std::vector<Frame> sent{{"head", pattern_of(5)}, {"", {}}, {"x", pattern_of(3'000'000)}};
  std::string stream;
  for (std::uint32_t i = 0; i < sent.size(); ++i) {
    stream += frame_opening(i, sent[i]) + std::string(sent[i].body.chars());
  }
  for (const std::size_t piece_size : {7U, 65'536U, 10'000'000U}) {
    const auto frames = decode_in_pieces(stream, piece_size);
    BOOST_REQUIRE(frames.size() == sent.size());
    for (std::size_t i = 0; i < sent.size(); ++i) {
      BOOST_CHECK(frames[i].head == sent[i].head && frames[i].body.chars() == sent[i].body.chars());
    }
  }
}

BOOST_AUTO_TEST_CASE(a_frame_out_of_sequence_or_past_the_limit_is_refused) {
  BOOST_CHECK(fails_with(Fault::protocol, [] { decode_in_pieces(frame_opening(1, {}), 64); }));
  BOOST_CHECK(fails_with(
      Fault::limit, [] { decode_in_pieces(encode(FramePrefix{0, 0, max_body_size + 1}), 64); }));
}

BOOST_AUTO_TEST_CASE(a_claimed_size_takes_no_memory) {
  FrameDecoder decoder;
  const std::string prefix = encode(FramePrefix{0, 0, max_body_size});
  std::string_view input = prefix;
  BOOST_CHECK(!decoder.feed(input));
  BOOST_CHECK(decoder.body_window().size() <= std::size_t{1} << 20U);
}

BOOST_AUTO_TEST_CASE(the_handshake_succeeds_with_the_same_token) {
  const Token token = Token::generate();
  Handshake dialer(Role::dialer, token, {"address"}, nonce('a'));
  Handshake acceptor(Role::acceptor, token, {"address"}, nonce('b'));
  for (int round = 0; round < 2; ++round) {
    pass_bytewise(dialer, acceptor);
    pass_bytewise(acceptor, dialer);
  }
  BOOST_CHECK(dialer.done() && acceptor.done());
}

BOOST_AUTO_TEST_CASE(a_stranger_gets_no_proof) {
  Handshake dialer(Role::dialer, Token::generate(), {"address"}, nonce('a'));
  Handshake acceptor(Role::acceptor, Token::generate(), {"address"}, nonce('b'));
  pass_bytewise(acceptor, dialer);
  BOOST_CHECK(fails_with(Fault::unauthorized, [&] { pass_bytewise(dialer, acceptor); }));
  BOOST_CHECK(!acceptor.done() && acceptor.take_output().empty());
}

BOOST_AUTO_TEST_CASE(a_proof_cannot_be_reflected_or_replayed) {
  const Token token = Token::generate();
  Handshake dialer(Role::dialer, token, {"address"}, nonce('a'));
  pass_bytewise(dialer, dialer);
  BOOST_CHECK(fails_with(Fault::unauthorized, [&] { pass_bytewise(dialer, dialer); }));

  Handshake recorded(Role::dialer, token, {"address"}, nonce('a'));
  Handshake first(Role::acceptor, token, {"address"}, nonce('b'));
  pass_bytewise(first, recorded);
  Handshake second(Role::acceptor, token, {"address"}, nonce('c'));
  BOOST_CHECK(fails_with(Fault::unauthorized, [&] { pass_bytewise(recorded, second); }));
}

BOOST_AUTO_TEST_CASE(a_proof_is_good_only_at_the_address_that_was_dialled) {
  const Token token = Token::generate();
  Handshake dialer(Role::dialer, token, {"address"}, nonce('a'));
  Handshake elsewhere(Role::acceptor, token, {"another"}, nonce('b'));
  pass_bytewise(elsewhere, dialer);
  BOOST_CHECK(fails_with(Fault::unauthorized, [&] { pass_bytewise(dialer, elsewhere); }));
}

BOOST_AUTO_TEST_CASE(another_protocol_is_refused_at_its_first_bytes) {
  for (const std::string& greeting :
       {std::string("G"), "ROOST\r\n\x1a" + encode(protocol_version + 1)}) {
    Handshake acceptor(Role::acceptor, Token::generate(), {"address"}, nonce('a'));
    std::string_view input = greeting;
    BOOST_CHECK(fails_with(Fault::protocol, [&] { acceptor.feed(input); }));
  }
}

BOOST_AUTO_TEST_CASE(an_inflow_restores_order_and_drops_repeats_and_abandoned_flows) {
  ReorderBuffer<char> inflow;
  std::string delivered;
  const auto receive = [&](std::uint64_t flow, std::uint64_t sequence, char message) {
    inflow.receive({flow, sequence}, message, [&](char next) { delivered += next; });
  };
  receive(1, 3, 'x');
  for (const unsigned sequence : {2U, 0U, 0U, 3U, 2U, 1U, 1U, 4U}) {
    receive(2, sequence, static_cast<char>('a' + sequence));
  }
  receive(1, 5, 'x');
  BOOST_CHECK(delivered == "abcde");
  BOOST_CHECK(fails_with(Fault::protocol, [&] {
    for (std::uint64_t ahead = 0; ahead <= ReorderBuffer<char>::max_held_back; ++ahead)
      receive(2, 6 + ahead, 'z');
  }));
}

BOOST_AUTO_TEST_CASE(credit_runs_out_and_comes_back) {
  SendCredit spending;
  ReceiveCredit debt;
  for (const std::uint64_t cost : {credit_cost(0), credit_cost(100'000), 10 * credit_window}) {
    std::uint64_t sent = 0;
    for (; spending.has_credit(); ++sent) spending.spend(cost);
    BOOST_CHECK(sent >= 1 && (sent - 1) * cost < credit_window);
    for (; sent > 0; --sent) spending.refund(debt.consumed(cost));
    BOOST_CHECK(spending.has_credit());
  }
}

BOOST_AUTO_TEST_CASE(shared_memory_is_used_again_only_when_nobody_maps_it) {
  EventLoop loop("test");
  Segments segments(loop);
  const auto inode_of = [](const Bytes& body) {
    struct stat status{};
    ::fstat(body.file()->get(), &status);
    return status.st_ino;
  };
  const auto filled_with = [&](char filler) {
    const std::string half(min_shared_size, filler);
    return segments.join(std::array<std::string_view, 2>{half, half});
  };
  Bytes first = filled_with('a');
  const auto inode = inode_of(first);
  first = first.without_file();
  const Bytes second = filled_with('b');
  BOOST_CHECK(inode_of(second) != inode && first.chars().back() == 'a');
  first = {};
  const Bytes third = filled_with('c');
  BOOST_CHECK(third.chars().front() == 'c' && second.chars().front() == 'b');

  const Bytes other_reader = map_shared(second.file(), second.size());
  other_reader.data()[0] = std::byte{'x'};
  BOOST_CHECK(second.chars().front() == 'b');
  BOOST_CHECK(fails_with(Fault::protocol, [&] { map_shared(second.file(), second.size() + 1); }));
  loop.stop();
}

BOOST_AUTO_TEST_CASE(a_stream_delivers_each_frame_once_however_its_links_break) {
  ReliableStream sender;
  ReliableStream receiver;
  std::string delivered;
  for (const char letter : std::string("abcdef")) sender.add({{letter}});
  // Each link carries one frame more than the last before it breaks, and every other a ack.
  for (std::size_t carried = 1; !sender.unconfirmed().empty(); ++carried) {
    for (std::size_t i = 0; i < std::min(carried, sender.unconfirmed().size()); ++i) {
      const Frame& frame = sender.unconfirmed()[i];
      if (receiver.receive(sender.confirmed() + i, frame)) delivered += frame.head;
    }
    if (carried % 2 == 0) sender.confirm(receiver.take_ack());
  }
  BOOST_CHECK(delivered == "abcdef");
  BOOST_CHECK(fails_with(Fault::protocol, [&] { sender.confirm(7); }));
  BOOST_CHECK(fails_with(Fault::protocol, [&] { receiver.receive(7, {}); }));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_wire
