#include "host/spawn/process.hpp"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <cerrno>
#include <charconv>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "base/error.hpp"
#include "base/fd.hpp"
#include "base/text.hpp"

namespace roost::host {
namespace {

constexpr int first_inherited = 3;

// The fields are numbered as in proc_pid_stat(5).
constexpr int parent_field = 4;
constexpr int exit_code_field = 52;

std::optional<int> stat_field(pid_t pid, int field) {
  std::string line;
  std::getline(std::ifstream(text("/proc/{}/stat", pid)), line, '\0');
  const std::size_t name_end = line.rfind(')');  // The name, field 2, may hold anything.
  if (name_end == std::string::npos) return std::nullopt;
  std::istringstream fields(line.substr(name_end + 1));
  std::string skipped;
  for (int number = 3; number < field; ++number) fields >> skipped;
  int value = 0;
  return fields >> value ? std::optional(value) : std::nullopt;
}

std::vector<pid_t> ids_listed_in(const char* folder) {
  std::vector<pid_t> ids;
  std::error_code failure;
  for (std::filesystem::directory_iterator entry(folder, failure), end; !failure && entry != end;
       entry.increment(failure)) {
    const std::string name = entry->path().filename();
    pid_t id = 0;
    std::from_chars(name.data(), name.data() + name.size(), id);
    if (id > 0) ids.push_back(id);
  }
  return ids;
}

}  // namespace

std::vector<char*> null_terminated(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& string : strings) pointers.push_back(const_cast<char*>(string.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

pid_t start_process(const actor::TemplateSpec& spec, const std::vector<int>& descriptors) {
  if (spec.command.empty()) throw Error(Fault::invalid_argument, "the command is empty");
  // The descriptors are copied out of the way first, since one may have the number that another is
  // to get.
  const int first_free = first_inherited + static_cast<int>(descriptors.size());
  std::vector<Fd> copies;
  copies.reserve(descriptors.size());
  for (const int descriptor : descriptors) {
    copies.push_back(
        Fd::checked(::fcntl(descriptor, F_DUPFD_CLOEXEC, first_free), "copy a descriptor"));
  }

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  int target = first_inherited;
  for (const Fd& copy : copies) ::posix_spawn_file_actions_adddup2(&actions, copy.get(), target++);
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  if (!spec.directory.empty()) {
    ::posix_spawn_file_actions_addchdir_np(&actions, spec.directory.c_str());
  }

  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  sigset_t signals;
  ::sigemptyset(&signals);
  ::posix_spawnattr_setsigmask(&attributes, &signals);
  ::sigfillset(&signals);
  ::sigdelset(&signals, SIGHUP);  // Under nohup it stays ignored.
  ::posix_spawnattr_setsigdefault(&attributes, &signals);
  ::posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  pid_t pid = 0;
  const int failure = ::posix_spawnp(&pid, spec.command.front().c_str(), &actions, &attributes,
                                     null_terminated(spec.command).data(),
                                     null_terminated(spec.environment).data());
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  errno = failure;
  if (failure != 0) throw system_error(text("start {}", spec.command.front()));
  return pid;
}

std::string describe_exit(int wait_status) {
  if (!WIFSIGNALED(wait_status)) return text("exited with status {}", WEXITSTATUS(wait_status));
  const int signal = WTERMSIG(wait_status);
  switch (signal) {
    case SIGKILL:
      return "was killed by SIGKILL";
    case SIGTERM:
      return "was killed by SIGTERM";
    case SIGINT:
      return "was killed by SIGINT";
    case SIGSEGV:
      return "crashed with SIGSEGV";
    case SIGBUS:
      return "crashed with SIGBUS";
    case SIGILL:
      return "crashed with SIGILL";
    case SIGABRT:
      return "crashed with SIGABRT";
    default:
      return text("was killed by signal {}", signal);
  }
}

std::optional<int> early_exit_status(pid_t pid) {
  const auto status = stat_field(pid, exit_code_field);
  return status == 0 ? std::nullopt : status;
}

void kill_group(pid_t child) {
  ROOST_ASSERT(child > 1);
  ::kill(child, SIGKILL);
  ::kill(-child, SIGKILL);
}

void kill_all_descendants(Duration timeout) {
  const Time deadline = Clock::now() + timeout;
  while (Clock::now() < deadline) {
    for (const pid_t pid : ids_listed_in("/proc")) {
      if (stat_field(pid, parent_field) == ::getpid()) kill_group(pid);
    }
    pid_t reaped = 0;
    do {
      reaped = ::waitpid(-1, nullptr, WNOHANG);
    } while (reaped > 0);
    if (reaped < 0) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

void bind_to_cpus(const std::vector<unsigned>& cpus) {
  cpu_set_t set{};
  for (const unsigned cpu : cpus) CPU_SET(cpu, &set);
  for (const pid_t thread : ids_listed_in("/proc/self/task")) {
    if (::sched_setaffinity(thread, sizeof set, &set) != 0 && errno != ESRCH) {
      throw system_error("bind the proc to its CPUs");
    }
  }
}

void bind_to_memory(const std::vector<unsigned>& nodes) {
  cpu_set_t set{};  // A set of nodes has the same form.
  for (const unsigned node : nodes) CPU_SET(node, &set);
  if (::syscall(SYS_set_mempolicy, MPOL_BIND, &set, CPU_SETSIZE) != 0) {
    throw system_error("bind the proc to its memory");
  }
}

std::size_t count_own_threads() { return ids_listed_in("/proc/self/task").size(); }

}  // namespace roost::host
