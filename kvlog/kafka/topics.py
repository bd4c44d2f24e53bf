"""The logs that the server has open, as topics.

Rules:

- All use of a log's store goes through `Topic.run`, so that closing can wait for it.
- A log stays open until it is deleted, because only an open log applies its retention.
"""

import asyncio
import contextlib
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from kvlog.kafka import limits
from kvlog.kafka.protocol.errors import Code, KafkaError
from kvlog.kafka.runtime import Runtime
from kvlog.kafka.watch import LaneWatch
from kvlog.log import Log, handle_of
from kvlog.manager import LogManager
from kvlog_store.closing import Closable
from kvlog_store.errors import ConfigError, KvlogError, LogNotFoundError
from kvlog_store.records import Provisional, fixed

_NAME = re.compile(r"(?!\.\.?$)[a-zA-Z0-9._-]{1,249}")
_KAFKAS_OWN = {"__consumer_offsets", "__share_group_state", "__transaction_state"}
"""Clients would take an ordinary log's messages for Kafka's records of its state."""

_T = TypeVar("_T")


def check_topic_name(name: str) -> None:
    if name in _KAFKAS_OWN:
        raise KafkaError(Code.INVALID_TOPIC_EXCEPTION, f"kvlog lacks Kafka's own topic {name}")
    if not _NAME.fullmatch(name):
        rule = "a topic's name has 1 to 249 of the characters a-z A-Z 0-9 . _ -, and is not . or .."
        raise KafkaError(Code.INVALID_TOPIC_EXCEPTION, rule)


def _unknown() -> KafkaError:
    return KafkaError(Code.UNKNOWN_TOPIC_OR_PARTITION, "there is no such topic or partition")


def _fixed(log: Log[bytes]) -> Log[bytes]:
    """Clients keep the number of partitions that they are told."""
    source = handle_of(log).use().source
    if isinstance(source.store.options(), Provisional):
        source.store.configure(fixed)
    source.follow()
    return log


class Topic:
    def __init__(self, log: Log[bytes], runtime: Runtime) -> None:
        self.name = log.name
        self.log = log
        self.opened = handle_of(log).use()
        self.source = self.opened.source
        self.store = self.opened.store
        self.lanes = self.source.all_lanes
        self.watch = LaneWatch(self.source, runtime.loop)
        self.resources: set[Closable] = {self.watch}
        """What must be closed before the log is."""
        self.gone = False
        self.blocks = self.source.shape.when_full == "block"
        """Whether its last commit found that an append may wait for room."""
        self._runtime = runtime
        self._jobs: set[asyncio.Future[Any]] = set()

    async def run(self, call: Callable[..., _T], *args: object, **how: bool) -> _T:
        """Make the call in a thread. Raises `KafkaError` in place of any `KvlogError`."""
        if self.gone:
            raise _unknown()
        job = self._runtime.in_thread(functools.partial(call, *args), **how)
        self._jobs.add(job)
        try:
            return await job
        except KvlogError as error:
            raise self.failure(error) from None
        finally:
            self._jobs.discard(job)

    def failure(self, error: KvlogError, code: Code = Code.KAFKA_STORAGE_ERROR) -> KafkaError:
        """Tells the operator too, since few clients show the message."""
        if isinstance(error, LogNotFoundError):
            self.gone = True
            return _unknown()
        self._runtime.warn(f"topic {self.name!r}: {error}")
        return KafkaError(code, str(error))

    async def close(self) -> None:
        self.gone = True
        if self._jobs:
            await asyncio.wait(self._jobs)
        await self._runtime.in_thread(self._close)

    def _close(self) -> None:
        with contextlib.ExitStack() as steps:
            steps.callback(self.log.close)
            for resource in self.resources.copy():
                steps.callback(resource.close)


class Found(dict[str, Topic | KafkaError]):
    """The topics that a request names, or why each cannot be had."""

    def topic(self, name: str, lane: int = 0) -> Topic:
        if isinstance(topic := self[name], KafkaError):
            raise KafkaError(topic.code, topic.message)
        if lane not in topic.lanes:
            raise _unknown()
        return topic

    def existing(self) -> list[Topic]:
        return [topic for topic in self.values() if isinstance(topic, Topic)]


class Topics:
    def __init__(self, manager: LogManager, runtime: Runtime, max_topics: int) -> None:
        self.on_close: list[Callable[[Topic], None]] = []
        self._manager = manager
        self._runtime = runtime
        self._max_topics = max_topics
        self._open: dict[str, Topic] = {}
        self._names: set[str] = set()
        self._left_out: set[str] = set()
        self._changing = asyncio.Lock()

    async def find(self, names: Iterable[str]) -> Found:
        found, missing = Found(), []
        for name in names:
            if name in _KAFKAS_OWN:
                self._runtime.warn(
                    f"a client has asked for Kafka's topic {name}, which kvlog lacks"
                )
            if (topic := self._open.get(name)) and not topic.gone:
                found[name] = topic
            elif name not in found:
                found[name] = _unknown()
                missing.append(name)
        if missing:
            try:
                await self._list()
            except KafkaError as error:
                found.update(dict.fromkeys(missing, error))
                return found
            await self._open_each(self._names.intersection(missing), found)
        return found

    async def find_all(self) -> Found:
        await self._list()
        found = Found()
        await self._open_each(self._names, found)
        return found

    async def create(
        self, name: str, options: dict[str, Any], *, only_check: bool = False
    ) -> Topic | None:
        """Call it after `find`, which has brought the list of names up to date."""
        check_topic_name(name)
        async with self._changing:
            if name in self._names:
                raise KafkaError(Code.TOPIC_ALREADY_EXISTS, f"topic {name!r} already exists")
            self._check_room(options["partitions"])
            return None if only_check else await self._open_one(name, options)

    async def delete(self, topic: Topic) -> None:
        async with self._changing:
            if self._open.get(topic.name) is not topic:
                raise _unknown()
            await self._close(topic)
            await self._ask(lambda: self._manager.delete_log(topic.name), Code.POLICY_VIOLATION)
            self._names.discard(topic.name)

    async def close(self) -> None:
        for topic in list(self._open.values()):
            await self._close(topic)

    def _check_room(self, partitions: int) -> None:
        if len(self._names) >= self._max_topics:
            problem = f"the server has reached its limit of {self._max_topics} topics"
        elif partitions + sum(len(each.lanes) for each in self._open.values()) > limits.PARTITIONS:
            problem = f"the server would pass its limit of {limits.PARTITIONS} partitions"
        else:
            return
        self._runtime.warn(problem)
        raise KafkaError(Code.POLICY_VIOLATION, problem)

    async def _list(self) -> None:
        async with self._changing:
            names = set(await self._ask(self._manager.log_names))
            self._names = set(filter(_NAME.fullmatch, names)) - _KAFKAS_OWN
        for name in sorted(names - self._names - self._left_out):
            self._runtime.warn(f"log {name!r} is left out, because Kafka forbids such a name")
        self._left_out = names - self._names

    async def _open_each(self, names: set[str], found: Found) -> None:
        for name in sorted(names):
            try:
                async with self._changing:
                    found[name] = await self._open_one(name, None)
            except KafkaError as error:
                found[name] = error

    async def _open_one(self, name: str, create: dict[str, Any] | None) -> Topic:
        if topic := self._open.get(name):
            if not (topic.gone or create):
                return topic
            await self._close(topic)
        options = create or {"create": False}
        log = await self._ask(lambda: _fixed(self._manager.open_log(name, **options)))
        topic = self._open[name] = Topic(log, self._runtime)
        self._names.add(name)
        return topic

    async def _close(self, topic: Topic) -> None:
        del self._open[topic.name]
        try:
            await topic.close()
        except KvlogError as error:
            topic.failure(error)
        for listener in self.on_close:
            listener(topic)

    async def _ask(self, call: Callable[[], _T], refusal: Code = Code.INVALID_CONFIG) -> _T:
        try:
            return await self._runtime.in_thread(call)
        except LogNotFoundError:
            raise _unknown() from None
        except KvlogError as error:
            self._runtime.warn(str(error))
            code = refusal if type(error) is ConfigError else Code.KAFKA_STORAGE_ERROR
            raise KafkaError(code, str(error)) from None
