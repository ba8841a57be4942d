#pragma once

#include <algorithm>
#include <map>

#include "actor/messages.hpp"
#include "base/doorbell.hpp"
#include "net/protocol/flow.hpp"

namespace roost::actor {

// The credit that one proc has spent at other procs' mailboxes. The holder provides the locking.
class Credits {
 public:
  bool has_credit(const ProcId& proc, MailboxId mailbox) const {
    const auto there = spent_.find(proc);
    if (there == spent_.end()) return true;
    const auto spending = there->second.find(mailbox);
    return spending == there->second.end() || spending->second.has_credit();
  }

  bool has_credit(const Destination& to) const {
    return std::ranges::all_of(
        to.ranks, [&](std::uint32_t rank) { return has_credit({to.procs.id, rank}, to.mailbox); });
  }

  void spend(const ProcId& proc, MailboxId mailbox, std::size_t body_size) {
    spent_[proc][mailbox].spend(net::credit_cost(body_size));
  }

  void receive(const ProcId& from, const Credit& credit) {
    if (credit.closed) {
      spent_[from].erase(credit.mailbox);
    } else {
      spent_[from][credit.mailbox].refund(credit.amount);
    }
    subscribers_.ring();
  }

  void forget(const ProcId& proc) {
    spent_.erase(proc);
    subscribers_.ring();
  }

  Subscribers& subscribers() { return subscribers_; }

 private:
  std::map<ProcId, std::map<MailboxId, net::SendCredit>> spent_;
  Subscribers subscribers_;
};

}  // namespace roost::actor
