// The round trip of a small call between two C++ procs, against a bare socket, in microseconds.

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <iostream>
#include <roost/roost.hpp>
#include <vector>

namespace {

constexpr int rounds = 20'000;

struct Echo {
  int echo(int value) const { return value + offset; }
  int offset = 0;
};

template <typename Action>
double median_microseconds(Action action) {
  std::vector<double> times(rounds);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    action();
    time =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::nth_element(times, times.begin() + (rounds / 2));
  return times[rounds / 2];
}

double bare_socket() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0)
    throw std::runtime_error("no socket");
  char byte = 0;
  const pid_t child = ::fork();
  if (child == 0) {
    ::close(ends[0]);
    while (::read(ends[1], &byte, 1) == 1 && ::write(ends[1], &byte, 1) == 1) {
    }
    ::_exit(0);
  }
  const double time = median_microseconds([&] {
    if (::write(ends[0], &byte, 1) != 1 || ::read(ends[0], &byte, 1) != 1) {
      throw std::runtime_error("the echo has ended");
    }
  });
  for (const int end : ends) ::close(end);
  ::waitpid(child, nullptr, 0);
  return time;
}

int measure() {
  const double floor = bare_socket();
  const auto echo = roost::this_host().spawn_procs().spawn<Echo>("echo");
  const double call = median_microseconds([&] { echo.call_one<&Echo::echo>(1).get(); });
  std::cout << R"({"floor": )" << floor << R"(, "call": )" << call << "}\n";
  return 0;
}

}  // namespace

int main(int argc, char** argv) { return roost::run(argc, argv, measure); }
