#pragma once

#include <functional>
#include <memory>

#include "base/clock.hpp"
#include "base/fd.hpp"

namespace roost::net {

// One native thread that runs callbacks. It never takes Python's GIL and receives no signals.
//
// Whoever owns a loop declares it before the objects that use it, and calls stop() first thing in
// its destructor. Callbacks may therefore hold plain pointers to those objects.
class EventLoop {
 public:
  using Task = std::function<void()>;

  explicit EventLoop(const char* thread_name);
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  ~EventLoop();

  // Any thread.
  void post(Task task);
  void after(Duration delay, Task task);
  void every(Duration interval, Task task);

  // Any other thread. No callback runs after it.
  void stop();

 private:
  friend class Timer;
  friend class Watch;
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// Calls back once, unless it is destroyed first. It belongs to the loop's thread.
class Timer {
 public:
  Timer(EventLoop& loop, Duration delay, EventLoop::Task task);

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

// Calls back, once per request, when a descriptor is ready. Destroying it cancels the requests.
// It must not outlive the descriptor, and belongs to the loop's thread once a request is made.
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
