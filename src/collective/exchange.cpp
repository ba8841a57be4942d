#include "collective/exchange.hpp"

#include <utility>

#include "net/codec.hpp"

namespace roost::collective {

Exchange::Exchange(net::EventLoop& loop, const net::Address& address, net::Token token,
                   OnBroken on_broken)
    : loop_(loop),
      token_(std::move(token)),
      on_broken_(std::move(on_broken)),
      listener_(loop, address, token_,
                {.on_frame = [this](const net::LinkPtr&,
                                    net::Frame frame) { on_frame(std::move(frame)); },
                 .on_broken = {}}) {}

std::vector<Bytes> Exchange::all_reduce(const Attempt& attempt, std::uint32_t rank,
                                        const std::vector<net::Address>& ranks,
                                        const PartialSums& sums, const Bytes& note,
                                        const Bytes& result, const std::stop_token& stop) {
  {
    const std::scoped_lock lock(mutex_);
    advance_locked(attempt);
  }
  hang_up_unless(attempt.epoch);
  if (links_.empty()) dial(attempt.epoch, rank, ranks);

  TreeReduce reduce(rank, static_cast<std::uint32_t>(ranks.size()), sums, note, result,
                    [&](std::uint32_t to, const Piece& piece, Bytes body) {
                      links_[to]->send({net::encode(Label{attempt, rank, piece}), std::move(body)});
                    });
  while (!reduce.done()) {
    Parcel parcel = next_parcel(attempt, stop);
    reduce.receive(parcel.label.from, parcel.label.piece, std::move(parcel.body));
  }
  std::vector<Bytes> notes;
  for (const auto& [from, bytes] : reduce.notes()) notes.push_back(bytes);
  return notes;
}

void Exchange::hang_up_unless(std::uint64_t epoch) {
  if (epoch == links_epoch_) return;
  for (const auto& link : std::exchange(links_, {})) {
    if (link) link->close();
  }
}

void Exchange::dial(std::uint64_t epoch, std::uint32_t rank,
                    const std::vector<net::Address>& ranks) {
  links_epoch_ = epoch;
  links_.resize(ranks.size());
  for (std::uint32_t peer = 0; peer < ranks.size(); ++peer) {
    if (peer == rank) continue;
    links_[peer] = net::Link::dial(
        loop_, ranks[peer], token_,
        {.on_frame = [](const net::LinkPtr&,
                        const net::Frame&) { throw Error(Fault::protocol, "unexpected reply"); },
         .on_broken = [this, epoch, peer](const net::LinkPtr&,
                                          const Error& error) { on_broken_(epoch, peer, error); }});
  }
}

void Exchange::on_frame(net::Frame frame) {
  Parcel parcel{net::decode<Label>(frame.head), std::move(frame.body)};
  const std::scoped_lock lock(mutex_);
  advance_locked(parcel.label.attempt);
  if (parcel.label.attempt != newest_) return;
  parcels_.push_back(std::move(parcel));
  arrived_.notify_one();
}

void Exchange::advance_locked(const Attempt& attempt) {
  if (attempt <= newest_) return;
  newest_ = attempt;
  parcels_.clear();
}

Exchange::Parcel Exchange::next_parcel(const Attempt& attempt, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  arrived_.wait(lock, stop, [&] { return newest_ == attempt && !parcels_.empty(); });
  if (stop.stop_requested()) throw Error(Fault::aborted, "the all-reduce was aborted");
  Parcel parcel = std::move(parcels_.front());
  parcels_.pop_front();
  return parcel;
}

}  // namespace roost::collective
