// One suite for the CPU and the GPUs.

#include <bit>
#include <limits>
#include <random>

#include "device/scattered.hpp"
#include "gpus.hpp"
#include "support.hpp"
#include "tools/tree_sum.hpp"

namespace roost::test::of_device {
namespace {

std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.kind() == Fault::gpu ? error.what() : "another kind of error";
  }
  return "no error";
}

}  // namespace

BOOST_AUTO_TEST_SUITE(device_test)

BOOST_AUTO_TEST_CASE(a_scattered_vector_reads_and_adds_like_a_whole_one) {
  for (std::uint32_t seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    Floats memory = noisy_floats(8000, seed);
    Floats whole(memory.size());
    device::Scattered scattered;
    for (std::size_t at = random() % 50; at < memory.size(); at += random() % 3 * 700) {
      const std::size_t count = std::min<std::size_t>(random() % 900, memory.size() - at);
      std::copy_n(&memory[at], count, &whole[at]);
      scattered.append({{{at * 4, std::as_writable_bytes(std::span(memory).subspan(at, count))}}});
      at += count;
    }
    const std::size_t start = random() % whole.size();
    const Floats wanted(whole.begin() + static_cast<std::ptrdiff_t>(start), whole.end());
    const Bytes copy = vector_of(Floats(wanted.size(), 1));
    scattered.copy_to(copy, start * 4);
    BOOST_REQUIRE(same_bits(copy, wanted));
    const Bytes sum = vector_of(Floats(wanted.size(), -0.0F));
    scattered.add_to(sum, start * 4, 0);
    BOOST_REQUIRE(same_bits(sum, pairwise_sum({Floats(wanted.size(), -0.0F), wanted})));
  }
}

BOOST_AUTO_TEST_CASE(bytes_of_any_size_and_alignment_go_there_across_and_back) {
  for (const std::size_t size : {0UL, 1UL, 2UL << 20, 7'000'001UL, 20'000'001UL}) {
    const Bytes original = pattern_of(size + 2);
    const Bytes across = placed(original, place(1));
    device::copy(across.slice(1, size), placed(original).slice(2, size));
    const Bytes back = device::on_host(across);
    BOOST_CHECK(back.slice(1, size).chars() == original.slice(2, size).chars());
    BOOST_CHECK(back.chars().front() == original.chars().front());
    BOOST_CHECK(back.chars().back() == original.chars().back());
  }
}

BOOST_AUTO_TEST_CASE(a_sum_has_the_bits_that_the_cpu_gives) {
  // The last is more than one element for each thread of a grid.
  for (const std::size_t count :
       {3UL, 100'001UL, has_double() || !uses_gpus() ? 256UL : 17'000'000UL}) {
    std::vector leaves{noisy_floats(count, 1), noisy_floats(count, 2)};
    leaves[0][0] = leaves[1][0] = 1e-42F;
    leaves[0][1] = leaves[1][1] = -0.0F;
    leaves[0][2] = leaves[1][2] = std::numeric_limits<float>::max();
    const Bytes left = placed(vector_of(leaves[0]));
    const Bytes right = placed(vector_of(leaves[1]));
    const auto stream = device::at(place()).make_stream();
    stream->add(left, left, right, 0);
    stream->zero(right);
    stream->finish();
    BOOST_CHECK(stream->is_idle());
    BOOST_CHECK(same_bits(device::on_host(left), pairwise_sum(leaves)));
    BOOST_CHECK(same_bits(device::on_host(right), Floats(count)));
  }
}

BOOST_AUTO_TEST_CASE(a_sum_of_any_floats_at_any_offsets_rounds_as_on_the_cpu) {
  constexpr std::size_t size = 400'000;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector leaves(2, Floats(size / sizeof(float)));
  for (std::size_t i = 0; i < leaves[0].size(); ++i) {
    // Finite, and of about the same size, so that both count. Some are denormal.
    const auto bits = static_cast<std::uint32_t>(random() % 0x7e000000);
    leaves[0][i] = std::bit_cast<float>(bits);
    leaves[1][i] = std::bit_cast<float>(bits ^ static_cast<std::uint32_t>(random() & 0x81ffffff));
  }
  const auto shifted = [](const Floats& values, std::size_t offset) {
    Bytes room = device::at(place()).allocate(size + offset).slice(offset, size);
    device::copy(room, vector_of(values));
    return room;
  };
  const std::array vectors{shifted(leaves[0], 4), shifted(leaves[0], 8), shifted(leaves[1], 12)};
  const auto stream = device::at(place()).make_stream();
  stream->add(vectors[0], vectors[1], vectors[2], 0);
  stream->finish();
  BOOST_CHECK(same_bits(device::on_host(vectors[0]), pairwise_sum(leaves)));
}

BOOST_AUTO_TEST_CASE(a_vector_may_end_in_doubles) {
  struct Mixed {
    std::array<float, 2> floats;
    std::array<double, 3> doubles;
  };
  const auto bytes_of = [](const Mixed& mixed) {
    return Bytes::copy_of({reinterpret_cast<const char*>(&mixed), sizeof mixed});
  };
  const Bytes left = placed(bytes_of({{1, 2}, {1, 1e-320, 1e300}}));
  const Bytes right = placed(bytes_of({{3, 4}, {0x1p-52, 1e-320, 1e300}}));
  const auto stream = device::at(place()).make_stream();
  stream->add(left, left, right, 3);
  stream->finish();
  const Bytes expected = bytes_of({{4, 6}, {1 + 0x1p-52, 2 * 1e-320, 2e300}});
  BOOST_CHECK(device::on_host(left).chars() == expected.chars());
}

BOOST_AUTO_TEST_CASE(a_dma_buf_has_the_range_at_its_offset, *with_double()) {
  const Bytes neighbour = placed(pattern_of(5'000));
  const Bytes whole = placed(pattern_of(3'000'000));
  for (const std::size_t start : {0UL, 5'001UL, 2'500'000UL}) {
    const Bytes range = whole.slice(start, 10'000);
    const auto [file, offset] = device::gpu(0).dma_buf(range).value();
    std::string found(range.size(), '\0');
    ::lseek(file.get(), static_cast<off_t>(offset), SEEK_CUR);
    BOOST_REQUIRE(::read(file.get(), found.data(), found.size()) > 0);
    BOOST_CHECK(found == device::on_host(range).chars());
  }
}

BOOST_AUTO_TEST_CASE(a_stream_that_follows_another_sees_all_its_work) {
  const device::Device& device = device::at(place());
  const Bytes pinned = device.allocate_pinned(1 << 20);
  std::ranges::fill(pinned.floats(), 1.0F);
  const Bytes vector = device.allocate(pinned.size());
  const auto writer = device.make_stream();
  const auto reader = device.make_stream();
  writer->copy(vector, pinned);
  for (int round = 0; round < 100; ++round) writer->add(vector, vector, vector, 0);
  reader->follow(writer->id());
  reader->copy(pinned, vector);
  reader->finish();
  BOOST_CHECK(pinned.floats().back() == std::ldexp(1.0F, 100));
}

BOOST_AUTO_TEST_CASE(gpus_have_facts_and_limits, *with_gpus()) {
  const auto& gpus = device::survey().gpus;
  BOOST_CHECK(gpus.size() == 1 || gpus[0].identity != gpus[1].identity);
  BOOST_CHECK(gpus[0].bus.size() >= 12 && gpus[0].bus.find_first_of("ABCDEF") == std::string::npos);
  BOOST_CHECK(contains(message_of([&] { device::gpu(static_cast<int>(gpus.size())); }), "no GPU"));
  BOOST_CHECK(
      contains(message_of([&] { device::gpu(0).allocate(gpus[0].memory * 100); }), "emory"));
  BOOST_CHECK(message_of([] { device::try_gpu(0); }) == "no error");
}

BOOST_AUTO_TEST_CASE(the_double_works_late_and_keeps_the_host_out, *with_double()) {
  const Bytes vector = placed(vector_of({1}));
  const auto stream = device::gpu(0).make_stream();
  Gate gate(*stream);
  stream->zero(vector);
  BOOST_CHECK(!stream->is_idle() && device::on_host(vector).floats()[0] == 1);
  gate.open();
  stream->finish();
  std::array<int, 2> pipe{};
  BOOST_REQUIRE(::pipe(pipe.data()) == 0);
  const std::array ends{Fd(pipe[0]), Fd(pipe[1])};
  BOOST_CHECK(::write(ends[1].get(), vector.data(), 1) == -1 && errno == EFAULT);
}

BOOST_AUTO_TEST_CASE(an_error_names_its_cause_and_leaves_torchs_thread_as_it_was, *with_double()) {
  const Bytes vector = placed(vector_of({1}), 2);
  {
    const Failing broken("*", 214);
    const std::string message = message_of([&] { device::on_host(vector); });
    BOOST_CHECK(contains(message, "on GPU 2: uncorrectable ECC error"));
  }
  const bool is_hip = device::survey().platform == device::Platform::rocm;
  int current = 0;
  from_double<int(int*)>("hipGetDevice")(&current);
  BOOST_CHECK(current == (is_hip ? 0 : -1));
  BOOST_CHECK(!is_hip || from_double<int()>("hipGetLastError")() == 0);
  if (!is_hip) return;
  const Failing unsupported("hiprtcCompileProgram", 6);
  BOOST_CHECK(contains(message_of([] { device::try_gpu(3); }), "hiprtc cannot compile"));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_device
