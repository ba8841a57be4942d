#pragma once

#include <functional>
#include <memory>

#include "base/clock.hpp"
#include "base/fd.hpp"

namespace roost::net {

// A native thread that runs callbacks. It never takes Python's GIL, and receives no signals.
//
// The owner of a loop declares it before the objects that use it, and calls stop() at the start of
// its destructor. Callbacks may therefore hold plain pointers to those objects.
class EventLoop {
 public:
  using Task = std::function<void()>;

  explicit EventLoop(const char* thread_name);
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  ~EventLoop();

  // These may be called from any thread.
  void post(Task task);
  void after(Duration delay, Task task);
  void every(Duration interval, Task task);

  // Waits until no callback runs any more. It must not be called from the loop's own thread.
  void stop();

 private:
  friend class Timer;
  friend class Watch;
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// Calls back once, unless it is destroyed first. Only the loop's thread may use it.
class Timer {
 public:
  Timer(EventLoop& loop, Duration delay, EventLoop::Task task);

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

// Calls back, once per request, when a descriptor is ready. Destroying it cancels the requests. It
// must not outlive the descriptor, and after the first request only the loop's thread may use it.
class Watch {
 public:
  Watch(EventLoop& loop, const Fd& descriptor);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  void when_readable(EventLoop::Task task);
  void when_writable(EventLoop::Task task);

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace roost::net
