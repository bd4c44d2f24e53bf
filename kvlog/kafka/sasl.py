"""One connection's sign-in. Nothing that the client has sent is quoted in an error."""

import asyncio
from collections.abc import Callable
from typing import Any

from scramp import ScramException
from scramp.core import Nonce

from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.users import MECHANISMS, Users

PLAIN = "PLAIN"


def _refused() -> KafkaError:
    return KafkaError(Code.SASL_AUTHENTICATION_FAILED, "the user's name or password is wrong")


class SignIn:
    def __init__(
        self,
        users: Users,
        in_thread: Callable[[Callable[[], bool]], asyncio.Future[bool]],
        *,
        encrypted: bool,
    ) -> None:
        self.mechanisms = [*MECHANISMS, PLAIN] if encrypted else list(MECHANISMS)
        self.mechanism: str | None = None
        self.done = False
        self._users = users
        self._in_thread = in_thread
        self._scram: Any = None

    def choose(self, mechanism: str) -> None:
        if self.mechanism is not None:
            raise KafkaError(Code.ILLEGAL_SASL_STATE, "a mechanism was chosen twice")
        if mechanism not in self.mechanisms:
            problem = "PLAIN needs TLS" if mechanism == PLAIN else "the mechanism is unknown"
            raise KafkaError(Code.UNSUPPORTED_SASL_MECHANISM, problem)
        self.mechanism = mechanism

    async def answer(self, token: bytes) -> bytes:
        if self.mechanism is None:
            raise KafkaError(Code.ILLEGAL_SASL_STATE, "no mechanism was chosen")
        try:
            if self.mechanism == PLAIN:
                return await self._plain(token.decode())
            if self._scram is None:
                return self._first(self.mechanism, token.decode()).encode()
            return self._final(token.decode()).encode()
        except (ScramException, ValueError):
            raise _refused() from None

    async def _plain(self, message: str) -> bytes:
        acts_as, name, password = message.split("\0")
        if acts_as not in ("", name):
            raise _refused()
        if not await self._in_thread(lambda: self._users.has_password(name, password)):
            raise _refused()
        self.done = True
        return b""

    def _first(self, mechanism: str, message: str) -> str:
        self._scram = MECHANISMS[mechanism].make_server(
            lambda n: self._users.verifier(n, mechanism)
        )
        self._scram.set_client_first(message)
        return str(self._scram.get_server_first())

    def _final(self, message: str) -> str:
        # Before 2.6.1, librdkafka puts its own nonce once more in front of the whole one.
        whole = str(self._scram.nonce)
        doubled = whole.removesuffix(str(self._scram.s_nonce)) + whole
        if f",r={doubled}," in message:
            self._scram.nonce = Nonce(doubled)
        self._scram.set_client_final(message)
        self.done = True
        return str(self._scram.get_server_final())
