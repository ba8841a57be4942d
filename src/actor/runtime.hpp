#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "actor/deadlocks.hpp"
#include "actor/supervisor.hpp"
#include "net/pump.hpp"
#include "net/shared_memory.hpp"

namespace roost::actor {

// One proc's part in a job. It holds the parts, which have the state, behind one lock, and hands
// each frame that arrives to the part that it is for. Message bodies are opaque, and each actor's
// code runs elsewhere, on the thread of its driver. Any thread may call any function, and only
// wait() and flush() block.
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
  const ProcRef& self() const { return router_.self(); }
  // Turns true before any failure that follows from it is reported.
  bool orphaned() const { return orphaned_; }

  // Waiting: subscribe a doorbell, look, and wait. The waiting thread reads the proc's sockets.
  void wait(Doorbell& doorbell, Duration timeout, int also = -1) {
    pump_.wait(doorbell, timeout, also);
  }
  void spin(Doorbell& doorbell) { pump_.spin(doorbell); }
  void add_waiters_elsewhere(int change) { pump_.add_followers(change); }
  void subscribe(MailboxId mailbox, const std::shared_ptr<Doorbell>& doorbell);
  // See Deadlocks. Call it every second or so while an actor's message is held up.
  void note_wait(ActorId actor, const Destination& on, std::uint64_t call);
  // Returns once all that was sent has left this process, or at the timeout.
  void flush(Duration timeout);

  // Sending. Ask for credit first, or the receivers' memory has no bound. Without credit, the
  // doorbell rings when there may be some.
  Bytes join(std::span<const std::string_view> pieces) { return segments_.join(pieces); }
  bool has_credit(const Destination& to, const std::shared_ptr<Doorbell>& doorbell);
  CallPtr call(const Destination& to, Envelope envelope, const Bytes& body,
               Gather gather = Gather::merged);
  void cast(const Destination& to, Envelope envelope, const Bytes& body);

  // Ports.
  MailboxId open_port();
  void close_port(MailboxId port);
  std::optional<Delivery> take(MailboxId port);

  // Driving an actor; see Lifecycle. A driver begins in Phase::starting, and calls advance() after
  // each phase until it is given Phase::ended. It passes an error if the actor's code raised one,
  // and always if the constructor did not return.
  NextPhase advance(ActorId actor, const std::optional<std::string>& error,
                    const ExitTimeouts& timeouts);
  // The actor is done with its last message, except for replies that it gives later. The result is
  // null also while it has an alert.
  std::optional<Delivery> take_message(ActorId actor);
  std::optional<Alert> take_alert(ActorId actor);
  bool has_alert(ActorId actor);
  void finish_alert(ActorId actor, const Alert& alert, bool is_handled, const std::string& error);
  bool must_exit(ActorId actor);
  void abort(ActorId actor, const std::string& cause);
  // Ends an actor at once, because its driver could not start or has broken down.
  void fail_actor(ActorId actor, const std::string& cause);

  void reply(const ReplyAddress& to, Outcome outcome, Bytes body);
  // The sender of a reply address calls lend(). Its receiver calls take_over(), and from then on
  // the receiver's end fails the call.
  void lend(const ReplyAddress& address);
  void take_over(ReplyAddress& address, const ProcRef& lender, ActorId actor);

  // Driving the proc itself, whose messages and alerts are those of `root_actor`. After fail_boot()
  // each actor that is spawned here fails with that cause.
  void fail_boot(const std::string& cause);
  // Once the proc shuts down, only the root is told of failures. Each of these begins that.
  void begin_shutdown();
  std::vector<CallPtr> stop_local_actors(const std::string& reason);
  std::vector<CallPtr> stop_root_children(ExitKind kind, Duration grace);
  bool is_shutting_down();

  // Owning meshes. Each call is answered once its procs or actors have started, or ended.
  CallPtr spawn(MeshSpec mesh);
  void replace_boot(std::uint64_t proc_mesh, const Bytes& body);
  CallPtr stop_procs(const Destination& procs, const std::string& reason, Duration grace);
  CallPtr stop_actors(const Destination& actors, const std::string& reason);

  // Hosts. Each call has an answer for each host, which says whether it was reached; after a
  // shutdown that is `failed`.
  CallPtr attach(const std::vector<net::Address>& hosts, const net::Token& token, Duration timeout,
                 Duration silence, const std::vector<net::Address>& tunnels = {});
  CallPtr shut_down(const std::vector<net::Address>& hosts);

 private:
  // Holds the mutex. Before it unlocks, it carries out the effects that were queued meanwhile.
  class Lock {
   public:
    explicit Lock(Runtime& runtime) : runtime_(runtime), lock_(runtime.mutex_) {}
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() { runtime_.apply_effects(); }  // NOLINT(*-exception-escape): only a bug can throw.

   private:
    Runtime& runtime_;
    std::scoped_lock<std::mutex> lock_;
  };

  // These run on the reading thread. `peer` is null for the link to the agent.
  void on_frame(const ProcId* peer, const net::Frame& frame);
  void on_connected(const ProcRef& peer, Fd socket);
  void on_agent_lost(const Error& error);

  Timer timer();

  // All of these need the lock.
  void apply_effects();
  void send_probes();
  void receive(Packet packet, Bytes body);
  void on_arrival(Router::Arrival arrival);
  void on_notification(const Notification& notification, const Bytes& body);
  void on_down(const ProcDown& down);

  net::EventLoop loop_{"roost-actors"};
  net::Token token_;
  std::function<void()> on_orphaned_;
  std::atomic<bool> orphaned_ = false;
  net::Pump pump_{loop_};
  net::Segments segments_{loop_};

  std::mutex mutex_;  // Taken after the pump's and before a link's.
  Router router_;
  PendingCalls calls_;
  Credits credits_;
  Sender sender_{router_, calls_, credits_};
  Mailboxes mailboxes_{router_, timer()};
  ActorTable actors_;
  Supervisor supervisor_{router_, sender_, actors_, timer()};
  Deadlocks deadlocks_;
};

}  // namespace roost::actor
