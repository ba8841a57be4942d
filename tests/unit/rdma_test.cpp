// One suite for every path. With ROOST_NIC set, verbs is among them. See also gpus.hpp.

#include <spawn.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <boost/test/unit_test.hpp>
#include <future>

#include "../doubles/verbs.hpp"
#include "base/text.hpp"
#include "gpus.hpp"
#include "net/codec.hpp"
#include "rdma/fabric.hpp"
#include "rdma/transfer_engine.hpp"
#include "support.hpp"

namespace roost::test::of_rdma {
namespace {

using namespace rdma;
using namespace std::chrono_literals;

constexpr auto reads = Direction::read;
constexpr auto writes = Direction::write;
const char* const secret = "a token for these tests";

bool has_nic() { return std::getenv("ROOST_NIC") != nullptr; }  // NOLINT(concurrency-mt-unsafe)

// A sandbox's kernel may not let a process reach another's memory.
Path usual_path() {
  char byte = 0;
  const iovec place{&byte, 1};
  return ::process_vm_readv(::getpid(), &place, 1, &place, 1, 0) == 1 ? Path::same_host : Path::tcp;
}

// Settings of NCCL's in its file, for the scope.
class NcclFile {
 public:
  explicit NcclFile(std::string_view lines) {
    std::ofstream(folder_.path() / "nccl.conf") << lines;
    ::setenv("NCCL_CONF_FILE", (folder_.path() / "nccl.conf").c_str(), 1);  // NOLINT(*-mt-unsafe)
  }
  NcclFile(const NcclFile&) = delete;
  NcclFile& operator=(const NcclFile&) = delete;
  ~NcclFile() { ::unsetenv("NCCL_CONF_FILE"); }  // NOLINT(*-mt-unsafe)

 private:
  TemporaryFolder folder_;
};

Paths only(Path path) {
  Paths paths = path == Path::verbs ? Paths::usual() : Paths{};
  paths.same_host = path == Path::same_host;
  paths.tcp = path == Path::tcp;
  return paths;
}

struct Pair {
  Path path;
  TransferEngine owner{net::any_loopback_port(), {secret}, only(path)};
  TransferEngine client{net::any_loopback_port(), {secret}, only(path)};

  void run(const std::vector<Transfer>& transfers) {
    BOOST_CHECK(client.run(transfers, patience) == path);
  }
  std::string error_of(const Transfer& transfer, Duration timeout = patience) {
    try {
      client.run({transfer}, timeout);
    } catch (const Error& error) {
      return error.what();
    }
    return "no error";
  }
};

void on_each_path(const std::function<void(Pair&)>& test) {
  for (const Path path : {Path::same_host, Path::verbs, Path::tcp}) {
    if (path == Path::verbs && !has_nic()) continue;
    if (path == Path::same_host && usual_path() != path) continue;
    BOOST_TEST_CONTEXT("path " << static_cast<int>(path)) {
      Pair pair{path};
      test(pair);
    }
  }
}

Bytes filled(std::size_t size, char value) {
  return placed(Bytes::copy_of(std::string(size, value)));
}

std::string contents(const Bytes& bytes) { return std::string(device::on_host(bytes).chars()); }

bool is_all(const Bytes& bytes, char value) {
  return contents(bytes).find_first_not_of(value) == std::string_view::npos;
}

class OwnerProcess {
 public:
  explicit OwnerProcess(std::size_t size) {
    std::array<int, 2> ends{};
    BOOST_REQUIRE(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) == 0);
    socket_ = Fd(ends[0]);
    std::array<std::string, 3> words{program_at("roost-owner"), secret, std::to_string(size)};
    std::array<char*, 4> arguments{words[0].data(), words[1].data(), words[2].data()};
    posix_spawn_file_actions_t actions{};
    ::posix_spawn_file_actions_init(&actions);
    for (const int stream : {0, 1}) ::posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
    BOOST_REQUIRE(::posix_spawn(&pid, arguments[0], &actions, nullptr, arguments.data(), environ) ==
                  0);
    ::posix_spawn_file_actions_destroy(&actions);
    ::close(ends[1]);
    std::string said(1024, 0);
    said.resize(static_cast<std::size_t>(::read(socket_.get(), said.data(), said.size())));
    handle = net::decode<Handle>(said);
  }
  OwnerProcess(const OwnerProcess&) = delete;
  OwnerProcess& operator=(const OwnerProcess&) = delete;
  ~OwnerProcess() {
    ::kill(pid, SIGKILL);
    ::waitpid(pid, nullptr, 0);
  }

  pid_t pid = 0;
  Handle handle;

 private:
  Fd socket_;
};

}  // namespace

BOOST_AUTO_TEST_SUITE(rdma_test)

BOOST_AUTO_TEST_CASE(whole_buffers_and_ranges_are_read_and_written) {
  on_each_path([](Pair& pair) {
    // Above the size of a piece on each path, and at an odd address.
    const std::size_t size = pair.path == Path::same_host ? 17'000'001 : 5'000'001;
    const Bytes original = placed(pattern_of(size + 3)).slice(3, size);
    const Bytes copy = filled(size + 2, '#');
    const Handle handle = pair.owner.expose(original, true);
    pair.run({{reads, handle, copy.slice(1, size)}, {reads, pair.owner.expose({}, false), {}}});
    BOOST_CHECK(contents(copy.slice(1, size)) == contents(original));
    BOOST_CHECK(contents(copy).front() == '#' && contents(copy).back() == '#');

    pair.run({{writes, handle, filled(size - 20, 'w'), 10}});
    BOOST_CHECK(is_all(original.slice(10, size - 20), 'w'));
    for (const std::size_t edge : {std::size_t{0}, size - 10}) {
      BOOST_CHECK(contents(original.slice(edge, 10)) == contents(copy.slice(edge + 1, 10)));
    }
  });
}

BOOST_AUTO_TEST_CASE(many_transfers_to_several_owners_run_from_several_threads) {
  on_each_path([](Pair& pair) {
    constexpr std::size_t count = 600;
    TransferEngine other(net::any_loopback_port(), {secret}, only(pair.path));
    const Bytes original = placed(pattern_of(count));
    const std::array handles{pair.owner.expose(original, false), other.expose(original, false)};
    const auto gather = [&] {
      const Bytes copy = filled(count, 0);
      pair.client.expose(copy, true);  // Its registration serves all the pieces.
      std::vector<Transfer> transfers;
      transfers.reserve(count);
      for (std::size_t i = 0; i < count; ++i) {
        transfers.push_back({reads, handles.at(i % 2), copy.slice(i, 1), i});
      }
      return pair.client.run(transfers, patience) == pair.path &&
             contents(copy) == contents(original);
    };
    std::vector<std::future<bool>> threads(6);
    for (auto& thread : threads) thread = std::async(std::launch::async, gather);
    for (auto& thread : threads) BOOST_CHECK(thread.get());
  });
}

BOOST_AUTO_TEST_CASE(no_memory_outside_a_live_buffer_is_touched) {
  on_each_path([](Pair& pair) {
    const Bytes around = filled(30, '#');
    const Bytes ours = filled(11, 'w');
    const Handle handle = pair.owner.expose(around.slice(10, 10), true);
    Handle stretched = handle;
    stretched.size = 11;
    Handle unlocked = pair.owner.expose(around.slice(10, 10), false);
    BOOST_CHECK(contains(pair.error_of({writes, unlocked, ours.slice(0, 1)}), "read-only"));
    unlocked.writable = true;
    BOOST_CHECK(contains(pair.error_of({writes, unlocked, ours.slice(0, 1)}), "read-only"));
    for (const Direction direction : {reads, writes}) {
      BOOST_CHECK(contains(pair.error_of({direction, handle, ours}), "outside"));
      BOOST_CHECK(contains(pair.error_of({direction, stretched, ours}), "outside"));
      BOOST_CHECK(contains(pair.error_of({direction, handle, ours, ~0ULL}), "outside"));
    }
    pair.run({{reads, handle, filled(10, 0)}});
    pair.client.drop(handle, patience);
    // The same memory under new names, until a card must have used the old key again.
    for (int round = 0; round < 300; ++round) {
      pair.client.drop(pair.owner.expose(around.slice(10, 10), true), patience);
    }
    pair.owner.expose(around.slice(10, 10), true);
    for (const Direction direction : {reads, writes}) {
      BOOST_CHECK(contains(pair.error_of({direction, handle, ours.slice(0, 10)}), "dropped"));
    }
    BOOST_CHECK(is_all(around, '#'));
    BOOST_CHECK(is_all(ours, 'w'));
  });
}

BOOST_AUTO_TEST_CASE(a_dropped_buffer_is_let_go) {
  on_each_path([](Pair& pair) {
    Inbox<bool> freed;
    std::array<std::byte, 8> memory{};
    const auto tell = [&](void*) { freed.push(true); };
    const Handle handle = pair.owner.expose({{memory.data(), tell}, memory}, true);
    pair.run({{reads, handle, filled(8, 0)}, {writes, handle, filled(0, 0)}});
    BOOST_CHECK(freed.empty());
    pair.client.drop(handle, patience);
    BOOST_CHECK(freed.pop());
  });
}

BOOST_AUTO_TEST_CASE(an_owner_that_dies_in_mid_transfer_is_an_error) {
  on_each_path([](Pair& pair) {
    constexpr std::size_t size = std::size_t{4} << 20;
    const OwnerProcess owner(size);
    const Bytes target = filled(size, '#');
    pair.client.expose(target, true);
    // Far more than could ever pass. The owner dies once the first of it has.
    const Bytes first = filled(1, '#');
    std::vector<Transfer> transfers(100'000, {reads, owner.handle, target});
    transfers.front() = {writes, owner.handle, first};
    auto outcome = std::async(std::launch::async, [&] {
      return fails_with(Fault::disconnected, [&] { pair.client.run(transfers, patience); });
    });
    const Bytes seen = filled(1, 0);
    while (!is_all(seen, '#')) pair.run({{reads, owner.handle, seen}});
    ::kill(owner.pid, SIGKILL);
    BOOST_CHECK(outcome.get());
    BOOST_CHECK(contains(pair.error_of({reads, owner.handle, seen}), "its process has ended"));
  });
}

BOOST_AUTO_TEST_CASE(a_frozen_owner_costs_the_timeout_and_nothing_lands_later) {
  on_each_path([](Pair& pair) {
    const OwnerProcess owner(100);
    const Bytes target = filled(100, '#');
    pair.run({{reads, owner.handle, filled(100, '#')}});
    freeze(owner.pid);
    if (pair.path == Path::verbs) {
      pair.run({{reads, owner.handle, target}});  // The card needs nobody.
      BOOST_CHECK(is_all(target, 0));
      return;
    }
    BOOST_CHECK(contains(pair.error_of({reads, owner.handle, target}, 50ms), "timeout"));
    ::kill(owner.pid, SIGCONT);
    pair.run({{reads, owner.handle, filled(100, '#')}});
    BOOST_CHECK(is_all(target, '#'));
  });
}

BOOST_AUTO_TEST_CASE(the_best_path_of_both_ends_is_taken_and_the_token_is_proved) {
  const Bytes memory = filled(8, 'a');
  TransferEngine plain(net::any_loopback_port(), {secret}, only(Path::tcp));
  TransferEngine usual(net::any_loopback_port(), {secret}, Paths::usual());
  const Transfer from_plain{reads, plain.expose(memory, false), filled(8, 0)};
  const Transfer from_usual{reads, usual.expose(memory, false), filled(8, 0)};
  BOOST_CHECK(usual.run({from_plain}, patience) == Path::tcp);
  BOOST_CHECK(plain.run({from_usual}, patience) == Path::tcp);
  BOOST_CHECK(usual.run({from_usual}, patience) == usual_path());
  BOOST_CHECK(contains(Pair{Path::same_host}.error_of(from_plain), "TCP is not allowed"));
  TransferEngine stranger(net::any_loopback_port(), net::Token::generate(), Paths::usual());
  BOOST_CHECK(fails_with(Fault::unauthorized, [&] { stranger.run({from_usual}, patience); }));

  net::EventLoop loop("test");
  std::stop_source stopped;
  stopped.request_stop();
  BOOST_CHECK(fails_with(Fault::aborted, [&] {
    Channel(loop, from_plain.remote.address, {secret})
        .run({&from_plain, 1}, {.stop = stopped.get_token()});
  }));
  loop.stop();
}

BOOST_AUTO_TEST_CASE(a_gpus_memory_and_the_hosts_meet_on_each_path_or_by_tcp, *with_gpus()) {
  const Bytes pattern = pattern_of(5'000'001);
  const auto exchange = [&](TransferEngine& engine, const Handle& handle, std::optional<int> gpu) {
    const Bytes back = device::at(gpu).allocate(pattern.size());
    engine.run({{writes, handle, placed(pattern, gpu)}}, patience);
    const Path path = engine.run({{reads, handle, back}}, patience);
    BOOST_CHECK(contents(back) == pattern.chars());
    engine.run({{writes, handle, placed(filled(pattern.size(), 0), gpu)}}, patience);
    return path;
  };
  on_each_path([&](Pair& pair) {
    exchange(pair.client, pair.owner.expose(Bytes::allocate(pattern.size()), true), place());
    exchange(pair.client, pair.owner.expose(filled(pattern.size(), 0), true), std::nullopt);
  });
  const OwnerProcess owner(pattern.size());
  TransferEngine usual(net::any_loopback_port(), {secret}, Paths::usual("off"));
  BOOST_CHECK(exchange(usual, owner.handle, place()) == usual_path());
  BOOST_CHECK(exchange(usual, owner.handle, std::nullopt) == Path::tcp);
  if (!has_double()) return;
  const Failing no_peer_access("map", 217);
  BOOST_CHECK(exchange(usual, owner.handle, place(1)) == Path::tcp);
}

BOOST_AUTO_TEST_CASE(a_fault_of_the_owners_gpu_is_named, *with_double()) {
  Pair pair{Path::tcp};
  const Handle handle = pair.owner.expose(filled(8, 0), true);
  const Failing broken("*", 214);
  for (const Direction direction : {reads, writes}) {
    const std::string error = pair.error_of({direction, handle, pattern_of(8)});
    BOOST_CHECK(contains(error, "its owner cannot") && contains(error, "ECC"));
  }
}

BOOST_AUTO_TEST_CASE(a_card_takes_a_gpus_memory_as_a_dma_buf_or_as_peer_memory_or_not_at_all,
                     *boost::unit_test::precondition([](auto) {
                       return has_nic() && has_double();
                     })) {
  Paths paths = only(Path::verbs);
  paths.tcp = true;
  TransferEngine engine(net::any_loopback_port(), {secret}, paths);
  const auto path_taken = [&] {
    const Bytes original = placed(pattern_of(10'000)).slice(5'000, 4'000);
    const Bytes copy = filled(original.size(), 0);
    const Path path = engine.run({{reads, engine.expose(original, false), copy}}, patience);
    BOOST_CHECK(contents(copy) == contents(original));
    return path;
  };
  BOOST_CHECK(path_taken() == Path::verbs);
  const Failing no_dma_buf("export", 801);
  BOOST_CHECK(path_taken() == Path::tcp);
  ::setenv("ROOST_DOUBLE_PEER_MEMORY", "1", 1);  // NOLINT(concurrency-mt-unsafe)
  BOOST_CHECK(path_taken() == Path::verbs);
  ::unsetenv("ROOST_DOUBLE_PEER_MEMORY");  // NOLINT(concurrency-mt-unsafe)
}

BOOST_AUTO_TEST_CASE(the_nearest_card_is_behind_the_same_switch_or_on_the_same_socket) {
  const TemporaryFolder sysfs;
  const auto device = [&](const std::string& path, int socket) {
    std::filesystem::create_directories(sysfs.path() / path);
    std::ofstream(sysfs.path() / path / "numa_node") << socket;
    const auto link = sysfs.path() / std::filesystem::path(path).filename();
    std::filesystem::create_symlink(path, link);
    return link.string();
  };
  const std::string gpu = device("pci0000:70/0000:70:01.0/0000:71:00.0/0000:7a:00.0", 0);
  const std::array cards{device("pci0000:70/0000:70:01.0/0000:71:00.0/0000:7b:00.0", 0),
                         device("pci0000:70/0000:70:01.0/0000:71:00.0/0000:73:00.0", 0),
                         device("pci0000:70/0000:70:02.0/0000:7c:00.0", 0),
                         device("pci0000:10/0000:10:01.0/0000:11:00.0", 0),
                         device("pci0000:80/0000:80:01.0/0000:81:00.0", 1),
                         std::string("/nowhere")};
  for (std::size_t i = 1; i < cards.size(); ++i) {
    BOOST_CHECK(nearness(cards.at(i - 1), gpu) > nearness(cards.at(i), gpu));
  }
}

BOOST_AUTO_TEST_CASE(a_nic_that_is_named_must_be_there) {
  BOOST_CHECK(!Paths::usual("off").nic);
  BOOST_CHECK(fails_with(Fault::system, [] { Paths::usual("nowhere"); }));
  if (!has_nic()) return;
  const std::string name = Paths::usual().nic->name();
  const std::string device = name.substr(0, name.find(':'));
  BOOST_CHECK(open_nic("")->name() == name);
  BOOST_CHECK(open_nic(device + ":1:0")->name() == device + ":1:0");
  BOOST_CHECK(fails_with(Fault::system, [&] { open_nic(device + ":9"); }));
  BOOST_CHECK(fails_with(Fault::system, [&] { open_nic(device + ":1:200"); }));
  for (const char* rest : {":", ":x", ":1:", ":1:1:1", ":999"}) {
    BOOST_CHECK(fails_with(Fault::invalid_argument, [&] { open_nic(device + rest); }));
  }
}

BOOST_AUTO_TEST_CASE(nccls_settings_are_read_as_nccl_reads_them) {
  {
    const NcclFile file(
        "#NCCL_IB_SL=9\nNCCL_IB_TC=0x60\r\nNCCL_IB_PKEY=1\nNCCL_IB_GID_INDEX=-1\nNCCL_IB_RETRY_CNT="
        "13\nNCCL_IB_TIMEOUT=5");
    ::setenv("NCCL_IB_TIMEOUT", "22", 1);  // NOLINT(*-mt-unsafe)
    const FabricSettings found = FabricSettings::usual();
    ::unsetenv("NCCL_IB_TIMEOUT");  // NOLINT(*-mt-unsafe)
    BOOST_CHECK(found.service_level == 0 && found.traffic_class == 96 && !found.gid_index);
    BOOST_CHECK(found.partition_key_index == 1 && found.retries == 7 && found.timeout == 22);
  }
  {
    const NcclFile file("NCCL_IB_TIMEOUT=40");
    BOOST_CHECK(FabricSettings::usual().timeout == 31);
  }
  for (const char* wrong : {"NCCL_IB_SL=16", "NCCL_IB_TC=high"}) {
    const NcclFile file(wrong);
    BOOST_CHECK(fails_with(Fault::invalid_argument, [] { FabricSettings::usual(); }));
  }
  const auto allowed_by = [](const char* ports) {
    const FabricSettings settings{.ports = ports};
    return text("{:d}{:d}{:d}", settings.allows("mlx5_1", 1), settings.allows("mlx5_1", 2),
                settings.allows("mlx5_10", 1));
  };
  BOOST_CHECK(allowed_by("") == "111" && allowed_by("mlx5") == "111" &&
              allowed_by("mlx4") == "000");
  BOOST_CHECK(allowed_by("=mlx5_1") == "110" && allowed_by("=mlx5_1:2,mlx5_10") == "011");
  BOOST_CHECK(allowed_by("^=mlx5_1") == "001" && allowed_by("^mlx5_1:1") == "010");
}

BOOST_AUTO_TEST_CASE(a_card_is_used_with_nccls_settings, *boost::unit_test::precondition([](auto) {
                       return has_nic() && has_double();
                     })) {
  decltype(&double_fabric_use) fabric_use = nullptr;
  Library::loaded("libibverbs").value().require(fabric_use, "double_fabric_use");
  for (const bool is_relaxed : {true, false}) {
    const NcclFile file(text("NCCL_IB_TC=106\nNCCL_IB_SL=3\nNCCL_IB_TIMEOUT=19\n{}",
                             is_relaxed ? "" : "NCCL_IB_PCI_RELAXED_ORDERING=0"));
    Paths paths = only(Path::verbs);
    paths.nic = open_nic("", text("not opened yet {}", is_relaxed));
    TransferEngine engine(net::any_loopback_port(), {secret}, paths);
    const Handle handle = engine.expose(pattern_of(100), false);
    BOOST_CHECK(engine.run({{reads, handle, Bytes::allocate(100)}}, patience) == Path::verbs);
    const FabricUse use = fabric_use();
    BOOST_CHECK(use.traffic_class == 106 && use.service_level == 3 && use.timeout == 19);
    BOOST_CHECK(use.relaxed_ordering == is_relaxed && use.partition_key_index == 0);
  }
  for (const char* against :
       {"NCCL_IB_HCA=^rxe", "NCCL_IB_PKEY=9", "NCCL_IB_GID_INDEX=200", "NCCL_IB_DISABLE=1"}) {
    const NcclFile file(against);
    BOOST_CHECK(fails_with(Fault::system, [&] { open_nic("", against); }));
  }
}

BOOST_AUTO_TEST_CASE(memory_that_cannot_be_registered_goes_by_tcp,
                     *boost::unit_test::precondition([](auto) { return has_nic(); })) {
  Paths paths = only(Path::verbs);
  paths.tcp = true;
  TransferEngine engine(net::any_loopback_port(), {secret}, paths);
  const Bytes memory = pattern_of(1'000'000);
  const Bytes copy = Bytes::allocate(memory.size());
  const Handle registered = engine.expose(memory, false);
  rlimit usual{};
  ::getrlimit(RLIMIT_MEMLOCK, &usual);
  const rlimit tight{std::size_t{1} << 20, usual.rlim_max};
  BOOST_CHECK(engine.run({{reads, registered, copy}}, patience) == Path::verbs);
  ::setrlimit(RLIMIT_MEMLOCK, &tight);
  BOOST_CHECK(engine.run({{reads, registered, copy}}, patience) == Path::tcp);
  BOOST_CHECK(engine.run({{reads, engine.expose(memory, false), copy}}, patience) == Path::tcp);
  ::setrlimit(RLIMIT_MEMLOCK, &usual);
  BOOST_CHECK(engine.run({{reads, registered, copy}}, patience) == Path::verbs);
  BOOST_CHECK(contents(copy) == contents(memory));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace roost::test::of_rdma
