#include "net/event_loop.hpp"

#include <pthread.h>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <csignal>
#include <thread>
#include <utility>

#include "base/error.hpp"

namespace roost::net {

namespace asio = boost::asio;

struct EventLoop::Impl {
  asio::io_context context{1};
  std::thread thread;
};

EventLoop::EventLoop(const char* thread_name) : impl_(std::make_unique<Impl>()) {
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  impl_->thread = std::thread([context = &impl_->context] {
    const auto keep_running = asio::make_work_guard(*context);
    context->run();
  });
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  ::pthread_setname_np(impl_->thread.native_handle(), thread_name);
}

EventLoop::~EventLoop() { stop(); }

void EventLoop::post(Task task) { asio::post(impl_->context, std::move(task)); }

void EventLoop::after(Duration delay, Task task) {
  auto timer = std::make_shared<asio::steady_timer>(impl_->context, delay);
  timer->async_wait([timer, task = std::move(task)](boost::system::error_code) { task(); });
}

void EventLoop::every(Duration interval, Task task) {
  after(interval, [this, interval, task = std::move(task)] {
    task();
    every(interval, task);
  });
}

void EventLoop::stop() {
  impl_->context.stop();
  if (impl_->thread.joinable()) impl_->thread.join();
}

struct Timer::Impl {
  asio::steady_timer timer;
};

Timer::Timer(EventLoop& loop, Duration delay, EventLoop::Task task)
    : impl_(std::make_shared<Impl>(Impl{asio::steady_timer(loop.impl_->context, delay)})) {
  impl_->timer.async_wait(
      [alive = std::weak_ptr(impl_), task = std::move(task)](boost::system::error_code) {
        if (!alive.expired()) task();
      });
}

struct Watch::Impl : std::enable_shared_from_this<Impl> {
  Impl(asio::io_context& context, int number) : descriptor(context) {
    boost::system::error_code failure;
    if (descriptor.assign(number, failure)) {
      throw Error(Fault::system, "cannot watch a socket: " + failure.message());
    }
  }

  void wait(asio::posix::descriptor_base::wait_type type, EventLoop::Task task) {
    // A completion can be queued already when the watch is destroyed.
    descriptor.async_wait(
        type, [alive = weak_from_this(), task = std::move(task)](boost::system::error_code) {
          if (!alive.expired()) task();
        });
  }

  asio::posix::stream_descriptor descriptor;
};

Watch::Watch(EventLoop& loop, const Fd& descriptor)
    : impl_(std::make_shared<Impl>(loop.impl_->context, descriptor.get())) {}

Watch::~Watch() { impl_->descriptor.release(); }

void Watch::when_readable(EventLoop::Task task) {
  impl_->wait(asio::posix::descriptor_base::wait_read, std::move(task));
}

void Watch::when_writable(EventLoop::Task task) {
  impl_->wait(asio::posix::descriptor_base::wait_write, std::move(task));
}

}  // namespace roost::net
