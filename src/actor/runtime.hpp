#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "actor/call.hpp"
#include "actor/mailbox.hpp"
#include "actor/router.hpp"
#include "actor/supervision.hpp"

namespace roost::actor {

// One proc's part in a job: its mailboxes, its calls and the meshes that it owns. Message bodies
// are opaque, and the actors' code runs elsewhere, on threads that take from the mailboxes. Every
// function may be called from any thread, and only wait_for_credit blocks.
class Runtime {
 public:
  using CallPtr = std::shared_ptr<Call>;

  // `on_orphaned` runs on the runtime's thread if this proc's own host agent is lost.
  Runtime(net::Token token, ProcRef self, std::function<void()> on_orphaned);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  const net::Token& token() const { return token_; }
  const ProcRef& self() const { return self_; }
  // Turns true before any failure that follows from it is reported.
  bool orphaned() const { return orphaned_; }

  // Owning. Each call is answered once its procs or actors have started, or ended.
  CallPtr spawn_procs(MailboxId owner, std::string name, const Destination& procs,
                      const Recipe& recipe, const Bytes& boot);
  CallPtr spawn_actors(MailboxId owner, std::string name, const Destination& actors,
                       const Bytes& body);
  CallPtr stop_procs(const Destination& procs, const Bytes& reason, Duration grace);
  CallPtr stop_actors(const Destination& actors, const Bytes& reason);

  // Sending. Wait for credit first, or the receivers' memory has no bound.
  bool wait_for_credit(const Destination& to, Duration timeout);
  CallPtr call(const Destination& to, const Bytes& body);
  void cast(const Destination& to, LetterKind kind, const Bytes& body);

  // Receiving.
  MailboxId open_port();
  void close_port(MailboxId port);
  void subscribe(MailboxId mailbox, const std::shared_ptr<Doorbell>& doorbell);
  std::optional<Delivery> take(MailboxId mailbox);
  std::optional<Failure> take_failure(MailboxId mailbox);
  void reply(const Delivery& to, Outcome outcome, Bytes body);
  // Refuses the actor's letters from now on, stops what it owns, and tells its owner.
  void end_actor(MailboxId actor, const std::string& cause, bool failed);
  bool has_ended(MailboxId actor);

 private:
  struct PendingCall {
    CallPtr call;
    std::uint64_t proc_mesh = 0;
    std::vector<std::uint32_t> ranks;
  };

  CallPtr send(const Destination& to, Letter letter, const Bytes& body, bool wants_reply);
  // Null once it is closed.
  Mailbox* open_mailbox_locked(MailboxId id);
  void close_locked(MailboxId id, const std::string& reason);

  // On the loop's thread.
  void on_message(const ProcRef& from, const PeerMessage& message, Bytes body);
  void on_letter_locked(Delivery delivery);
  void on_down(const ProcDown& down);

  net::EventLoop loop_{"roost-actors"};
  net::Token token_;
  ProcRef self_;
  std::atomic<bool> orphaned_ = false;
  Router router_;

  std::mutex mutex_;  // Taken before the router's.
  std::condition_variable credit_changed_;
  std::map<MailboxId, Mailbox> mailboxes_;
  RecentMap<MailboxId, std::string> ended_{std::size_t{1} << 16};  // Actors, with the reason.
  std::map<MailboxId, ProcRef> owners_;                            // Of the live actors here.
  std::map<ProcId, std::map<MailboxId, net::Outflow>> outflows_;
  std::map<std::uint64_t, PendingCall> calls_;
  std::uint64_t last_call_ = 0;
  Supervision supervision_;
};

}  // namespace roost::actor
