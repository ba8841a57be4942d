#include <boost/test/unit_test.hpp>
#include <thread>

#include "net/listener.hpp"
#include "support.hpp"

namespace roost::test::of_link {
namespace {

using namespace net;

struct End {
  Inbox<Frame> frames;
  Inbox<Fault> breaks;
  LinkHandlers handlers() {
    return {[this](const LinkPtr&, Frame frame) { frames.push(std::move(frame)); },
            [this](const LinkPtr&, const Error& error) { breaks.push(error.kind()); }};
  }
};

struct Network {
  Network() { listener.start(); }
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network() { loop.stop(); }

  EventLoop loop{"test"};
  Token token = Token::generate();
  End server;
  End client;
  Listener listener{loop, any_loopback_port(), token, server.handlers()};
};

}  // namespace

BOOST_FIXTURE_TEST_SUITE(link_test, Network)

BOOST_AUTO_TEST_CASE(frames_from_several_threads_arrive_whole_and_in_order) {
  constexpr std::size_t threads = 3;
  constexpr std::size_t frames = 200;
  const Bytes data = pattern_of(std::size_t{8} << 20U);
  const auto body = [&](std::size_t i) { return data.slice(i, i % 50 == 0 ? 8'000'000 : i * 31); };
  const auto link = Link::dial(loop, listener.address(), token, client.handlers());
  std::vector<std::jthread> senders;
  senders.reserve(threads);
  for (std::size_t sender = 0; sender < threads; ++sender) {
    senders.emplace_back([&, sender] {
      for (std::size_t i = 0; i < frames; ++i) link->send({std::to_string(sender), body(i)});
    });
  }
  std::vector<std::size_t> next(threads);
  for (std::size_t i = 0; i < threads * frames; ++i) {
    const Frame frame = server.frames.pop();
    BOOST_REQUIRE(frame.body.chars() == body(next.at(std::stoul(frame.head))++).chars());
  }
  link->close();
  BOOST_CHECK(server.breaks.pop() == Fault::disconnected);
  BOOST_CHECK(client.breaks.empty());
}

BOOST_AUTO_TEST_CASE(a_link_without_the_token_delivers_nothing) {
  Link::dial(loop, listener.address(), Token::generate(), client.handlers())->send({"hello", {}});
  BOOST_CHECK(server.breaks.pop() == Fault::unauthorized);
  BOOST_CHECK(client.breaks.pop() == Fault::disconnected);
  BOOST_CHECK(server.frames.empty());
}

BOOST_AUTO_TEST_CASE(silent_connections_do_not_keep_a_peer_out) {
  std::vector<Fd> silent(300);
  for (Fd& socket : silent) socket = begin_connect(listener.address());
  Link::dial(loop, listener.address(), token, client.handlers())->send({"hello", {}});
  BOOST_CHECK(server.frames.pop().head == "hello");
}

BOOST_AUTO_TEST_CASE(more_peers_than_may_wait_for_their_handshakes_all_get_in) {
  constexpr std::size_t peers = 400;
  for (std::size_t peer = 0; peer < peers; ++peer) {
    Link::dial(loop, listener.address(), token, client.handlers())->send({"hello", {}});
  }
  for (std::size_t peer = 0; peer < peers; ++peer)
    BOOST_REQUIRE(server.frames.pop().head == "hello");
  BOOST_CHECK(client.breaks.empty());
}

BOOST_AUTO_TEST_CASE(a_link_that_is_closed_during_its_handshake_leaves_nothing_in_the_loop) {
  const Fd mute = listen_on(any_loopback_port());
  Inbox<bool> released;
  LinkHandlers handlers = client.handlers();
  handlers.on_frame = [witness = std::shared_ptr<void>(nullptr, [&](void*) {
                         released.push(true);
                       })](const LinkPtr&, const Frame&) {};
  loop.post([link = Link::dial(loop, bound_address(mute), token, std::move(handlers))] {
    link->close();
  });
  BOOST_CHECK(released.pop());
}

BOOST_AUTO_TEST_CASE(a_destroyed_timer_lets_go_of_its_task_without_running_it) {
  Inbox<std::string> news;
  loop.post([&] {
    const std::shared_ptr<void> witness(nullptr, [&](void*) { news.push("released"); });
    const Timer timer(loop, 2 * patience, [&news, witness] { news.push("ran"); });
  });
  BOOST_CHECK(news.pop() == "released");
}

BOOST_AUTO_TEST_CASE(a_bad_address_breaks_the_link) {
  Link::dial(loop, fresh_unix_address(), token, client.handlers());
  BOOST_CHECK(client.breaks.pop() == Fault::refused);
  Link::dial(loop, "tcp://127.0.0.1:99999", token, client.handlers());
  BOOST_CHECK(client.breaks.pop() == Fault::invalid_argument);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_link
