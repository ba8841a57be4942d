#include "net/ring.hpp"

#include <sys/wait.h>

#include <boost/test/unit_test.hpp>
#include <csignal>
#include <random>
#include <thread>

#include "net/link.hpp"
#include "support.hpp"

namespace roost::test::of_ring {
namespace {

using namespace net;
using namespace std::chrono_literals;

// A link whose reader is whoever waits in the pump, or else the loop.
struct Pair {
  Pair() {
    auto [ours, theirs] = socket_pair();
    const auto on_frame = [this](const LinkPtr&, Frame frame) {
      frames.push(std::move(frame));
      ++arrived;
      doorbell.ring();
    };
    const auto on_broken = [this](const LinkPtr&, const Error&) {
      is_broken = true;
      doorbell.ring();
    };
    reader = Link::adopt(loop, std::move(ours), {on_frame, on_broken}, &pump);
    writer = Link::adopt(loop, std::move(theirs), {});
  }
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;
  ~Pair() { loop.stop(); }

  void wait_until(const std::function<bool()>& condition) {
    for (const Time deadline = Clock::now() + patience; !condition();) {
      BOOST_REQUIRE(Clock::now() < deadline);
      pump.wait(doorbell, patience);
    }
  }

  // Returns once a frame has come without any byte on the socket.
  void warm_up() {
    for (const Time deadline = Clock::now() + patience; Clock::now() < deadline;) {
      const std::size_t count = arrived;
      const std::uint64_t bytes = reader->bytes_received();
      writer->send({"warm", {}});
      wait_until([&] { return arrived > count; });
      frames.pop();
      if (reader->bytes_received() == bytes) return;
    }
    BOOST_FAIL("no frame went through the ring");
  }

  EventLoop loop{"test"};
  Pump pump{loop, 1s};
  Doorbell doorbell;
  Inbox<Frame> frames;
  std::atomic<std::size_t> arrived = 0;
  std::atomic<bool> is_broken = false;
  LinkPtr reader;
  LinkPtr writer;
};

}  // namespace

BOOST_AUTO_TEST_SUITE(ring_test)

BOOST_FIXTURE_TEST_CASE(frames_keep_their_order_while_the_reader_comes_and_goes, Pair) {
  constexpr std::size_t count = 20'000;
  const Bytes data = pattern_of(std::size_t{1} << 20U);
  const auto body = [&](std::size_t i) { return data.slice(i, i % 97 == 0 ? i * 20 : i % 3000); };
  warm_up();
  const std::size_t goal = arrived + count;
  const std::jthread sender([&] {
    for (std::size_t i = 0; i < count; ++i) {
      writer->send({std::to_string(i), body(i)});
      if (i % 50 == 0) std::this_thread::sleep_for(100us);
    }
  });
  for (std::mt19937 random(goal); arrived < goal;) {
    wait_until([&, next = std::min(goal, arrived + (random() % 999))] { return arrived >= next; });
    std::this_thread::sleep_for(random() % 8 * 1ms);  // The loop takes over after some of these.
  }
  for (std::size_t i = 0; i < count; ++i) {
    const Frame frame = frames.pop();
    BOOST_REQUIRE(frame.head == std::to_string(i) && frame.body.chars() == body(i).chars());
  }
}

BOOST_FIXTURE_TEST_CASE(a_frame_in_the_ring_arrives_also_if_nobody_waits, Pair) {
  warm_up();
  writer->send({"late", {}});
  BOOST_CHECK(frames.pop().head == "late");
}

BOOST_FIXTURE_TEST_CASE(what_a_writer_has_put_in_the_ring_arrives_before_its_end, Pair) {
  warm_up();
  writer->send({"last", {}});
  writer->close();
  wait_until([&] { return is_broken.load(); });
  BOOST_REQUIRE(!frames.empty());
  BOOST_CHECK(frames.pop().head == "last");
}

BOOST_AUTO_TEST_CASE(a_writer_that_is_killed_leaves_only_whole_frames) {
  const std::array<Frame, 2> kinds{{{"a", Bytes::copy_of(std::string(30'000, 'a'))},
                                    {"b", Bytes::copy_of(std::string(29'000, 'b'))}}};
  for (std::uint32_t last = 1; last < 40; ++last) {
    auto [reader, file] = Ring::create();
    Ring writer = Ring::open(*file);
    reader.set_polling(true);
    const pid_t child = ::fork();
    if (child == 0) {
      for (std::uint32_t next = 0;;) {
        if (writer.write(next, kinds.at(next % 2)) != Ring::Written::no) ++next;
      }
    }
    bool is_dead = false;
    for (std::uint32_t next = 0; !is_dead || !reader.is_empty();) {
      if (const auto frame = reader.read(next)) {
        BOOST_CHECK(frame->body.chars() == kinds.at(next++ % 2).body.chars());
      }
      if (next < last || std::exchange(is_dead, true)) continue;
      ::kill(child, SIGKILL);
      ::waitpid(child, nullptr, 0);
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_ring
