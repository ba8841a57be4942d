#include "net/protocol/handshake.hpp"

#include <algorithm>
#include <utility>

#include "base/hash.hpp"
#include "base/text.hpp"
#include "net/codec.hpp"

namespace roost::net {
namespace {

constexpr std::string_view magic = "ROOST\r\n\x1a";
constexpr std::size_t nonce_offset = magic.size() + sizeof protocol_version;
constexpr std::size_t greeting_size = nonce_offset + Handshake::nonce_size;
constexpr std::size_t proof_size = 32;

// Boost's digests compare with memcmp, whose time would reveal how much of a proof is right.
bool equal_in_constant_time(std::string_view left, std::string_view right) {
  ROOST_ASSERT(left.size() == right.size());
  unsigned difference = 0;
  for (std::size_t i = 0; i < left.size(); ++i) {
    difference |= static_cast<unsigned char>(left[i] ^ right[i]);
  }
  return difference == 0;
}

}  // namespace

Handshake::Handshake(Role role, Token token, std::vector<std::string> acceptor_addresses,
                     std::string nonce)
    : role_(role),
      token_(std::move(token)),
      acceptor_addresses_(std::move(acceptor_addresses)),
      nonce_(std::move(nonce)),
      output_(std::string(magic) + encode(protocol_version) + nonce_) {
  ROOST_ASSERT(nonce_.size() == nonce_size);
}

void Handshake::feed(std::string_view& input) {
  const std::size_t before = received_.size();
  const std::size_t count = std::min(greeting_size + proof_size - before, input.size());
  received_ += input.substr(0, count);
  input.remove_prefix(count);
  check_greeting();

  if (role_ == Role::dialer && before < greeting_size && received_.size() >= greeting_size) {
    output_ += proof_by(Role::dialer, acceptor_addresses_.front());
  }
  if (done_ || received_.size() < greeting_size + proof_size) return;
  const std::string* proven = proven_address();
  for (const std::string& other : token_.also_admitted) {
    if (proven != nullptr || role_ == Role::dialer) break;
    token_.secret = other;
    proven = proven_address();
  }
  if (proven == nullptr) {
    throw Error(Fault::unauthorized, "the peer does not have this job's token");
  }
  if (role_ == Role::acceptor) output_ += proof_by(Role::acceptor, *proven);
  done_ = true;
}

const std::string* Handshake::proven_address() const {
  const Role peer = role_ == Role::dialer ? Role::acceptor : Role::dialer;
  const auto proven = std::ranges::find_if(acceptor_addresses_, [&](const std::string& address) {
    return equal_in_constant_time(std::string_view(received_).substr(greeting_size),
                                  proof_by(peer, address));
  });
  return proven == acceptor_addresses_.end() ? nullptr : &*proven;
}

bool Handshake::greeted() const { return received_.size() >= greeting_size; }

std::string Handshake::take_output() { return std::exchange(output_, {}); }

void Handshake::check_greeting() const {
  const std::string_view greeting = received_;
  if (!magic.starts_with(greeting.substr(0, magic.size()))) {
    throw Error(Fault::protocol, "the peer does not speak Roost's protocol");
  }
  if (greeting.size() < nonce_offset) return;
  const auto version =
      decode<std::uint32_t>(greeting.substr(magic.size(), sizeof protocol_version));
  if (version != protocol_version) {
    throw Error(Fault::protocol, text("the peer speaks protocol {} and this process {}; install "
                                      "the same version of Roost everywhere",
                                      version, protocol_version));
  }
}

std::string Handshake::proof_by(Role prover, const std::string& address) const {
  const std::string theirs = received_.substr(nonce_offset, nonce_size);
  const std::string nonces = role_ == Role::dialer ? nonce_ + theirs : theirs + nonce_;
  return hmac_sha256(token_.secret,
                     (prover == Role::dialer ? "dialer" : "acceptor") + nonces + address);
}

}  // namespace roost::net
