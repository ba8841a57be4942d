#include "device/driver.hpp"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/environment.hpp"
#include "base/text.hpp"

namespace roost::device {
namespace {

std::vector<Platform> platforms_to_try() {
  std::string wish(variable("GPU_PLATFORM"));
  std::ranges::transform(wish, wish.begin(), [](unsigned char c) { return std::tolower(c); });
  if (wish == "none") return {};
  if (wish == "cuda") return {Platform::cuda};
  if (wish == "rocm") return {Platform::rocm};
  if (!wish.empty()) {
    throw Error(Fault::invalid_argument,
                text("GPU_PLATFORM is '{}'; set it to cuda, rocm or none, or unset it", wish));
  }
  // A torch for ROCm has loaded it, and can use no other vendor's GPUs.
  if (Library::loaded("libamdhip64")) return {Platform::rocm};
  return {Platform::cuda, Platform::rocm};
}

std::unique_ptr<Driver> load(Platform platform) {
  return platform == Platform::cuda ? load_cuda() : load_rocm();
}

DeviceFacts facts_of(const Driver& driver, int ordinal) {
  const std::string action = text("look at GPU {}", ordinal);
  constexpr int longest = 255;
  std::array<char, longest + 1> name{};
  std::array<char, longest + 1> bus{};
  api::Uuid uuid{};
  std::size_t memory = 0;
  int device = 0;
  driver.check(driver.device(&device, ordinal), action);
  driver.check(driver.name(name.data(), longest, device), action);
  driver.check(driver.bus(bus.data(), longest, device), action);
  driver.check(driver.uuid(&uuid, device), action);
  driver.check(driver.total_memory(&memory, device), action);
  std::ranges::transform(bus, bus.begin(), [](unsigned char c) { return std::tolower(c); });
  DeviceFacts facts{name.data(), text("{}/", bus.data()), bus.data(), memory};
  for (const unsigned char byte : uuid.bytes) facts.identity += text("{:02x}", byte);
  return facts;
}

struct Detection {
  Survey found;
  std::unique_ptr<Driver> driver;

  Detection() {
    for (const Platform platform : platforms_to_try()) {
      try {
        start(load(platform));
        return;
      } catch (const Error& error) {
        found.is_broken |= error.kind() == Fault::gpu;
        found.why_none += text("{}{}", found.why_none.empty() ? "" : "; ", error.what());
      }
    }
    if (found.why_none.empty()) found.why_none = "GPU_PLATFORM is none";
  }

  void start(std::unique_ptr<Driver> candidate) {
    int count = 0;
    int status = candidate->init(0);
    if (candidate->succeeded(status)) status = candidate->count(&count);
    if (!candidate->means_none(status)) candidate->check(status, "start " + candidate->path());
    if (!candidate->succeeded(status) || count == 0) {
      throw Error(Fault::system, text("{} finds no GPU", candidate->path()));
    }
    Survey survey{candidate->platform(), candidate->release(), candidate->path()};
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      survey.gpus.push_back(facts_of(*candidate, ordinal));
    }
    candidate->watch_for_faults();
    found = std::move(survey);
    driver = std::move(candidate);
  }
};

const Detection& detection() {
  static const Detection& instance = *new Detection;  // Memory may be freed as the process exits.
  return instance;
}

}  // namespace

Driver::Driver(Platform platform, const Library& library)
    : platform_(platform), path_(library.path()) {
  const auto either = [&](const char* cuda, const char* hip) {
    return platform == Platform::cuda ? cuda : hip;
  };
#define ROOST_REQUIRE(entry, cuda, hip, parameters) library.require(entry, either(#cuda, #hip));
  ROOST_DRIVER_FUNCTIONS(ROOST_REQUIRE)
#undef ROOST_REQUIRE
}

const Driver& Driver::get() {
  if (detection().driver) return *detection().driver;
  throw Error(Fault::gpu, text("there is no GPU to use: {}", survey().why_none));
}

void Driver::check(int status, std::string_view action) const {
  if (succeeded(status)) return;
  throw Error(Fault::gpu, text("cannot {}: {} ({} error {})", action, describe(status),
                               platform_ == Platform::cuda ? "CUDA" : "HIP", status));
}

const Survey& survey() { return detection().found; }

bool has_gpu_library() {
  return std::ranges::any_of(platforms_to_try(), [](Platform platform) {
    try {
      return load(platform) != nullptr;
    } catch (const Error&) {
      return false;
    }
  });
}

}  // namespace roost::device
