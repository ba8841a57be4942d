#include "rdma/reader.hpp"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

#include "base/text.hpp"
#include "device/device.hpp"
#include "net/codec.hpp"
#include "rdma/tcp_protocol.hpp"

namespace roost::rdma {
namespace {

constexpr std::size_t piece_size = std::size_t{1} << 20;
constexpr std::size_t pieces_in_flight = 16;

}  // namespace

struct Reader::Arrivals {
  std::mutex mutex;
  std::condition_variable_any changed;
  std::deque<net::Frame> replies;
  std::optional<Error> failure;
};

Reader::Reader(net::EventLoop& loop, const net::Address& owner, const net::Token& token,
               Duration idle_timeout)
    : owner_(owner), idle_timeout_(idle_timeout), arrivals_(std::make_shared<Arrivals>()) {
  link_ = net::Link::dial(loop, owner, token,
                          {.on_frame =
                               [arrivals = arrivals_](const net::LinkPtr&, net::Frame frame) {
                                 const std::scoped_lock lock(arrivals->mutex);
                                 if (arrivals->replies.size() == pieces_in_flight) {
                                   throw Error(Fault::protocol,
                                               "the owner sent more than was asked for");
                                 }
                                 arrivals->replies.push_back(std::move(frame));
                                 arrivals->changed.notify_one();
                               },
                           .on_broken =
                               [arrivals = arrivals_](const net::LinkPtr&, const Error& error) {
                                 const std::scoped_lock lock(arrivals->mutex);
                                 arrivals->failure = error;
                                 arrivals->changed.notify_one();
                               },
                           .bulk = true});
}

Reader::~Reader() { link_->close(); }

void Reader::read(const std::vector<Read>& reads, const std::stop_token& stop) {
  std::deque<Bytes> awaited;
  const auto receive_one = [&] {
    const Bytes piece = next_reply(stop);
    if (piece.size() != awaited.front().size()) {
      throw Error(Fault::protocol, text("{} sent a piece of the wrong size", owner_));
    }
    device::cpu().copy(awaited.front(), piece);
    awaited.pop_front();
  };
  for (const auto& [from, into] : reads) {
    if (from.address != owner_ || from.size != into.size()) {
      throw Error(Fault::invalid_argument,
                  text("cannot read {} bytes at {} into {} bytes through a link to {}", from.size,
                       from.address, into.size(), owner_));
    }
    for (std::size_t offset = 0; offset < into.size(); offset += piece_size) {
      if (awaited.size() == pieces_in_flight) receive_one();
      awaited.push_back(into.slice(offset, std::min(piece_size, into.size() - offset)));
      link_->send({net::encode(ReadRequest{from.key, offset, awaited.back().size()}), {}});
    }
  }
  while (!awaited.empty()) receive_one();
}

Bytes Reader::next_reply(const std::stop_token& stop) {
  std::unique_lock lock(arrivals_->mutex);
  arrivals_->changed.wait_for(lock, stop, idle_timeout_,
                              [&] { return !arrivals_->replies.empty() || arrivals_->failure; });
  if (stop.stop_requested()) throw Error(Fault::aborted, "the read was aborted");
  if (arrivals_->replies.empty()) {
    const Error cause = arrivals_->failure.value_or(
        Error(Fault::timeout, text("no answer for {} s", in_seconds(idle_timeout_))));
    throw Error(cause.kind(), text("cannot read a buffer at {}: {}", owner_, cause.what()));
  }
  net::Frame reply = std::move(arrivals_->replies.front());
  arrivals_->replies.pop_front();
  if (!net::decode<ReadReply>(reply.head).found) {
    throw Error(Fault::invalid_argument,
                text("the buffer at {} was withdrawn, or is smaller than the read", owner_));
  }
  return std::move(reply.body);
}

}  // namespace roost::rdma
