#include "device/fatal.hpp"

#include <unistd.h>

#include <atomic>
#include <csignal>

#include "base/log.hpp"
#include "base/text.hpp"

namespace roost::device {
namespace {

std::atomic<const Fd*> fatal_file = nullptr;

}  // namespace

void record_fatal_faults_in(Fd file) { fatal_file = new Fd(std::move(file)); }

void record_fatal(std::string_view cause) {
  const std::string line = text("{}\n", cause);
  const Fd* file = fatal_file;
  if (file == nullptr || ::write(file->get(), line.data(), line.size()) < 0) warn(cause);
}

void kill_process(std::string_view cause) {
  record_fatal(text("this process is killed, since {}", cause));
  for (;;) ::kill(::getpid(), SIGKILL);
}

}  // namespace roost::device
