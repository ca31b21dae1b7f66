"""How a follower and the leader each show that they have the group's secret, without sending it.

The leader sends a challenge, the follower a greeting, and the leader a reply. Each has a fixed
size, so no stranger's bytes reach the decoder. The follower proves itself first, so a stranger who
connects gets nothing to test guesses against. With no secret the key is empty, and a greeting that
was recorded or made up still fails.
"""

import hmac
import secrets
import struct

from jax_engine.distributed.link import Link
from jax_engine.utils.peers import SECRET_VARIABLE, Peers

_WORD = b"jax-engine/2"
_NONCE_BYTES = _PROOF_BYTES = 32
_CLAIM = struct.Struct(f"<{len(_WORD)}sQQ{_NONCE_BYTES}s")
GREETING_BYTES = _CLAIM.size + _PROOF_BYTES
REFUSAL = bytes(_PROOF_BYTES)
_OTHER_PROTOCOL = "does not speak this version of jax-engine's protocol"


class HandshakeError(Exception):
    """A failed handshake. Its message follows a subject, as in "does not speak ..."."""


def new_challenge() -> bytes:
    return _WORD + secrets.token_bytes(_NONCE_BYTES)


def check_greeting(secret: bytes, challenge: bytes, greeting: bytes) -> tuple[int, int, bytes]:
    """The leader's side. Returns the follower's rank and group size, and the reply to send."""
    claim, proof = greeting[: _CLAIM.size], greeting[_CLAIM.size :]
    word, rank, size, _ = _CLAIM.unpack(claim)
    if word != _WORD:
        raise HandshakeError(_OTHER_PROTOCOL)
    _check(proof, _proof(secret, b"follower", challenge, claim))
    return rank, size, _proof(secret, b"leader", challenge, claim)


def greet(link: Link, peers: Peers, secret: bytes) -> None:
    """The follower's side."""
    if link.read(len(_WORD)) != _WORD:
        raise HandshakeError(_OTHER_PROTOCOL)
    challenge, nonce = _WORD + link.read(_NONCE_BYTES), secrets.token_bytes(_NONCE_BYTES)
    claim = _CLAIM.pack(_WORD, peers.process_id, peers.num_processes, nonce)
    link.send(claim + _proof(secret, b"follower", challenge, claim))
    _check(link.read(_PROOF_BYTES), _proof(secret, b"leader", challenge, claim))


def _proof(secret: bytes, role: bytes, challenge: bytes, claim: bytes) -> bytes:
    return hmac.digest(secret, role + challenge + claim, "sha256")


def _check(proof: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(proof, expected):
        raise HandshakeError(f"does not have the same {SECRET_VARIABLE}")
