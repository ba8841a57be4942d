#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <variant>

#include "net/listener.hpp"
#include "quorum/driver/view_store.hpp"
#include "quorum/lighthouse.hpp"

namespace roost::quorum {

// The store cannot be written, for example because its disk is full or read-only.
struct StoreUnwritable : Error {
  explicit StoreUnwritable(const Error& cause) : Error(cause) {}
};

// Runs a Lighthouse on real sockets, on a thread of its own. While a view cannot be stored it
// decides nothing, keeps its members, and tries again at each heartbeat.
class LighthouseServer {
 public:
  // News for the job's supervisor: a member was removed or waited for, or the job has ended. A
  // string says why a view cannot be stored, and an empty string that storing works again.
  using Event = std::variant<Removal, Pause, Reason, std::string>;

  // Throws StoreUnwritable if it cannot store its term.
  LighthouseServer(const LighthouseSettings& settings, ViewStore store, const net::Address& address,
                   const net::Token& token);
  LighthouseServer(const LighthouseServer&) = delete;
  LighthouseServer& operator=(const LighthouseServer&) = delete;
  ~LighthouseServer();

  // These may be called from any thread.
  const net::Address& address() const { return listener_.address(); }
  std::uint64_t term() const { return lighthouse_.term(); }
  bool is_deposed() const { return deposed_; }
  bool may_be_isolated() const { return may_be_isolated_; }
  void report_death(const MemberId& member);
  // Returns null at the timeout. Throws once this lighthouse can no longer serve.
  std::optional<Event> next_event(Duration timeout);

 private:
  Lighthouse claim(const LighthouseSettings& settings);
  void look_for_successor();

  // These run on the loop's thread.
  void on_frame(const net::LinkPtr& link, const net::Frame& frame);
  void on_broken(const net::LinkPtr& link);
  void flush_soon();
  void flush();
  void apply_effects(const Lighthouse::Effects& effects);
  void try_to_store();
  bool swap_in(const ViewRecord& record);
  void report_store_state(std::string trouble);
  void fail(const Error& error);

  net::EventLoop loop_{"roost-quorum"};
  // The store is polled on a second thread, so that a slow store delays no commit.
  net::EventLoop store_poller_{"roost-store"};
  ViewStore store_;
  std::uint64_t version_ = 0;
  net::Listener listener_;
  Lighthouse lighthouse_;
  bool flush_posted_ = false;
  std::optional<ViewRecord> unstored_;
  bool store_unwritable_ = false;
  std::map<MemberId, net::LinkPtr> links_;
  std::map<net::LinkPtr, MemberId> members_;

  std::atomic<bool> deposed_ = false;
  std::atomic<bool> may_be_isolated_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Event> events_;
  std::optional<Error> failure_;
};

}  // namespace roost::quorum
