"""Lets in only the tasks that know the job's secret, and encrypts what they say (CURVE with ZAP).

Every key comes from the secret, so there is nothing to hand out but that.
"""

import hashlib
import hmac
import logging
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

import zmq
from zmq.utils import z85

from paceline.settings import Settings, read_secret

if TYPE_CHECKING:
    from zmq.auth.thread import ThreadAuthenticator

_USER = "paceline"


@dataclass(frozen=True)
class Keys:
    """What both ends of a connection derive from the job's secret."""

    encrypts: bool
    server: bytes = field(repr=False)
    client: bytes = field(repr=False)
    token: str = field(repr=False)
    """Sent in the clear where encryption is off. It tells nothing of the secret or the other keys."""

    def present(self, socket: zmq.SyncSocket) -> None:
        """Makes a socket that connects prove that it knows the secret."""
        if self.encrypts:
            socket.curve_serverkey = zmq.curve_public(self.server)
            socket.curve_secretkey, socket.curve_publickey = self.client, zmq.curve_public(self.client)
        else:
            socket.plain_username, socket.plain_password = _USER.encode(), self.token.encode()

    def demand(self, socket: zmq.SyncSocket) -> "ThreadAuthenticator":
        """Makes a listening socket ask for that proof. CURVE alone lets in any client that knows its public key."""
        from zmq.auth.thread import ThreadAuthenticator  # It imports asyncio, which slows every start.

        # Its own log would show the token.
        authenticator = ThreadAuthenticator(socket.context, log=logging.Logger("paceline.zap", logging.CRITICAL))
        authenticator.start()
        socket.zap_domain = _USER.encode()
        if self.encrypts:
            authenticator.configure_curve_callback(_USER, self)
            socket.curve_secretkey, socket.curve_server = self.server, True
        else:
            authenticator.configure_plain(_USER, {_USER: self.token})
            socket.plain_server = True
        return authenticator

    def callback(self, domain: str, key: bytes) -> bool:
        """Tells ZeroMQ's authenticator whether a client's public key is the job's."""
        return hmac.compare_digest(key, zmq.curve_public(self.client))


def job_keys() -> Keys | None:
    """None if this task has no secret."""
    secret = read_secret()
    return _derive(secret, Settings.read().encryption == "on") if secret else None


@cache
def _derive(secret: str, encrypts: bool) -> Keys:
    # scrypt makes each guess at a secret costly for someone who has recorded a handshake.
    raw = hashlib.scrypt(secret.encode(errors="surrogateescape"), salt=b"paceline", n=2**14, r=8, p=1, dklen=96)
    return Keys(encrypts, z85.encode(raw[:32]), z85.encode(raw[32:64]), raw[64:].hex())
