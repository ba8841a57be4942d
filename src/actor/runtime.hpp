#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "actor/accounts.hpp"
#include "actor/call.hpp"
#include "actor/deadlocks.hpp"
#include "actor/residents.hpp"
#include "actor/router.hpp"
#include "actor/supervision.hpp"
#include "net/pump.hpp"
#include "net/shared_memory.hpp"

namespace roost::actor {

// One proc's part in a job: its mailboxes, its calls and the meshes that it owns. Message bodies
// are opaque, and the actors' code runs elsewhere, on threads that take from the mailboxes. Every
// function may be called from any thread, and only wait() and flush() block.
class Runtime {
 public:
  struct Setup {
    net::Token token;
    ProcRef self;
    Fd agent;  // A socket to the host agent.
    bool is_controller = false;
    std::function<void()> on_orphaned;  // Runs if that agent is lost.
  };

  explicit Runtime(Setup setup);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  const net::Token& token() const { return token_; }
  const ProcRef& self() const { return self_; }
  // Turns true before any failure that follows from it is reported.
  bool orphaned() const { return orphaned_; }

  // Waiting: subscribe a doorbell, look, and wait. The waiting thread reads the proc's sockets.
  void wait(Doorbell& doorbell, Duration timeout, int also = -1) {
    pump_.wait(doorbell, timeout, also);
  }
  void add_waiters_elsewhere(int change) { pump_.add_followers(change); }
  void subscribe(MailboxId mailbox, const std::shared_ptr<Doorbell>& doorbell);
  // See Deadlocks. Call it every second or so while an actor's letter is held up.
  void note_wait(ActorId actor, const Destination& on, std::uint64_t call);
  // Returns once all that was sent has left this process, or at the timeout.
  void flush(Duration timeout);

  // Sending. Ask for credit first, or the receivers' memory has no bound. Without credit, the
  // doorbell rings when there may be some.
  Bytes join(std::span<const std::string_view> pieces) { return segments_.join(pieces); }
  bool has_credit(const Destination& to, const std::shared_ptr<Doorbell>& doorbell);
  CallPtr call(const Destination& to, Letter letter, const Bytes& body,
               Gather gather = Gather::merged);
  void cast(const Destination& to, Letter letter, const Bytes& body);

  // Ports.
  MailboxId open_port();
  void close_port(MailboxId port);
  std::optional<Delivery> take(MailboxId port);

  // An actor's life; see Residents. To end, it calls stop_owned() and waits for that, runs its
  // cleanup after begin_cleanup(), and calls end_actor().
  std::optional<Delivery> take_letter(ActorId actor);
  std::optional<Alert> take_alert(ActorId actor);
  bool has_alert(ActorId actor);
  void reply(const ReplyAddress& to, Outcome outcome, Bytes body);
  // For the sender of a reply address, and for its receiver, whose end answers it from then on.
  void lend(const ReplyAddress& address);
  void take_over(ReplyAddress& address, const ProcRef& lender, ActorId actor);
  void request_end(ActorId actor, Ending ending);
  std::vector<CallPtr> stop_owned(ActorId actor, const Ending& ending, Duration grace);
  void begin_cleanup(ActorId actor, const Ending& ending, Duration limit);
  void end_actor(ActorId actor, const Ending& ending);
  bool lives(ActorId actor);

  // Owning. Each call is answered once its procs or actors have started, or ended.
  CallPtr spawn(Blueprint mesh);
  void replace_boot(std::uint64_t proc_mesh, const Bytes& body);
  CallPtr stop_procs(const Destination& procs, const std::string& reason, Duration grace);
  CallPtr stop_actors(const Destination& actors, const std::string& reason);

  // Hosts. Each call has an answer for each, which says whether it was reached; after a shutdown
  // that is `failed`.
  CallPtr attach(const std::vector<net::Address>& hosts, const net::Token& token, Duration patience,
                 Duration silence, const std::vector<net::Address>& tunnels = {});
  CallPtr shut_down(const std::vector<net::Address>& hosts);

 private:
  // The lock. Before it lets go, it carries out all that was set off under it.
  class Turn {
   public:
    explicit Turn(Runtime& runtime) : runtime_(runtime), lock_(runtime.mutex_) {}
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { runtime_.settle(); }  // NOLINT(*-exception-escape): only a bug can throw there.

   private:
    Runtime& runtime_;
    std::scoped_lock<std::mutex> lock_;
  };

  // On the reading thread.
  // `peer` is null for the link to the agent.
  void on_frame(const ProcId* peer, const net::Frame& frame);
  void on_connected(const ProcRef& peer, Fd socket);
  void on_agent_lost(const Error& error);

  // All of these need the lock.
  void settle();
  void after(Duration delay, std::function<void()> task);
  CallPtr send(const Destination& to, Letter letter, const Bytes& body,
               std::optional<Gather> gather);
  void receive(Packet packet, Bytes body);
  void on_arrival(Router::Arrival arrival);
  void on_notice(const Notice& notice, const Bytes& body);
  void on_down(const ProcDown& down);

  void carry_out(const Supervision::Effect& effect);
  CallPtr start(const Blueprint& mesh, std::optional<std::uint32_t> index);
  CallPtr stop(const Destination& members, const std::string& reason, Duration grace);
  void on_ended(ActorId actor);

  net::EventLoop loop_{"roost-actors"};
  net::Token token_;
  ProcRef self_;
  std::function<void()> on_orphaned_;
  std::atomic<bool> orphaned_ = false;
  net::Pump pump_{loop_};
  net::Segments segments_{loop_};

  std::mutex mutex_;  // Taken after the pump's and before a link's.
  Router router_;
  PendingCalls calls_;
  Accounts accounts_;
  Residents residents_;
  Deadlocks deadlocks_{router_, residents_, calls_, accounts_};
  Supervision supervision_;
};

}  // namespace roost::actor
