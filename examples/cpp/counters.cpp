// Typed actors without Python: four counters, one of which crashes and is restarted.

#include <cstdlib>
#include <iostream>
#include <roost/roost.hpp>
#include <vector>

namespace {

class Counter {
 public:
  explicit Counter(int start) : value_(start + static_cast<int>(roost::current_rank().rank)) {}

  int add(int amount) { return value_ += amount; }
  void crash() const { std::_Exit(value_); }

 private:
  int value_;
};

void print(const std::vector<int>& values) {
  for (const int value : values) std::cout << value << ' ';
  std::cout << '\n';
}

int count() {
  const auto procs =
      roost::this_host().spawn_procs({{"workers", 4}}, "procs", roost::RestartPolicy{});
  const auto counters = procs.spawn<Counter>("counters", 100);
  counters.broadcast<&Counter::add>(10);
  print(counters.call<&Counter::add>(0).get());  // 110 111 112 113

  try {
    counters.slice("workers", 2).call_one<&Counter::crash>().get();
  } catch (const roost::Error& error) {
    std::cout << error.what() << '\n';
  }
  print(counters.call<&Counter::add>(0).get());  // 110 111 102 113
  return 0;
}

}  // namespace

int main(int argc, char** argv) { return roost::run(argc, argv, count); }
