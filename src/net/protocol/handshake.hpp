#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "net/token.hpp"

namespace roost::net {

enum class Role : std::uint8_t { dialer, acceptor };

// Proves to each end of a connection that the other has the token, without revealing it. It does no
// I/O.
//
// Each side sends a greeting with a fresh nonce. The dialer then sends an HMAC of its role, both
// nonces and the acceptor's address. The acceptor sends its own HMAC only after checking that one,
// so a stranger who dials learns nothing that is derived from the token. The address is included so
// that a stranger who takes over a dead process's address cannot forward a proof to a live process.
class Handshake {
 public:
  static constexpr std::size_t nonce_size = 32;

  // A dialer passes the one address that it dialled. An acceptor passes all addresses that lead to
  // it.
  Handshake(Role role, Token token, std::vector<std::string> acceptor_addresses, std::string nonce);

  // Takes the handshake's bytes from the front of `input`. Throws if the peer is a stranger.
  void feed(std::string_view& input);
  std::string take_output();
  bool greeted() const;
  bool done() const { return done_; }

 private:
  void check_greeting() const;
  // Returns the address for which the peer has proved `token_.secret`, or null.
  const std::string* proven_address() const;
  std::string proof_by(Role prover, const std::string& address) const;

  Role role_;
  Token token_;
  std::vector<std::string> acceptor_addresses_;
  std::string nonce_;
  std::string received_;  // The peer's greeting, then its proof.
  std::string output_;
  bool done_ = false;
};

}  // namespace roost::net
