"""Hands one lane's messages to its readers in order, and knows how far they have all come.

Rules:

- The lane's position passes a message only when every reader has returned from it, or it is a dead
  letter.
- A reader that has returned from a message does not get it again from this object.
- Each delivery to each reader decodes the value anew, so none sees what another did to it.
- No threads, waits or retries here: the caller decides on those between rounds.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from kvlog_readers.callbacks import Callback, Round, refuse_coroutine
from kvlog_readers.consumer import LaneConsumer
from kvlog_readers.messages import Batch, undecoded
from kvlog_readers.notes import Note, Stuck
from kvlog_store.backoff import Backoff
from kvlog_store.clock import now_us, steady
from kvlog_store.records import MAX_ERROR_BYTES, Progress
from kvlog_store.scan import is_hole

SAVE_INTERVAL = 0.2


@attrs.frozen
class Failure:
    callback: Callback
    messages: Batch[Any]
    """What the reader was given: one message, unless it takes batches."""
    error: BaseException


class Exhausted(Failure):
    """The message had used up its attempts before this round, for all readers."""


@attrs.define
class Attempts:
    """How one message has failed so far."""

    offset: int
    count: int = 0
    error: str | None = None
    stuck: Stuck | None = None
    backoff: Backoff | None = None
    is_dead_letter: bool = False


class Dispatcher:
    def __init__(self, lane: LaneConsumer, attempts: int) -> None:
        self.lane = lane
        self.delivered = 0
        """How many messages all readers have returned from."""
        self.has_news = False
        """Whether there is something to save at once, although the position may be the same."""
        self._decode = lane.source.codec is not None
        self._round = Round((), self._decode)
        self._stopping = False
        self._ahead: dict[Callback, int] = {}
        self._served: set[Callback] = set()
        self._batch_offset: int | None = None
        self._resume_at: float | None = None
        self._failed = Attempts(lane.position, attempts, Note.parse(lane.start.failure).error)

    @property
    def position(self) -> int:
        """That of the oldest unfinished message, where the marker belongs."""
        return self.lane.position

    def in_hand(self) -> int | None:
        """From any thread: the offset of the oldest unfinished message, if a callback has it."""
        offset = self._round.offset
        return self._batch_offset if offset is None else offset

    def interrupt(self, *, for_good: bool = False) -> None:
        """From any thread: end the round after the message in hand."""
        self._stopping |= for_good
        self._round.interrupted = True

    # Delivering.

    def deliver(self, callbacks: Sequence[Callback], limit: int) -> Failure | bool:
        """One round of at most `limit` messages. False if there is none, True if all went well."""
        lane = self.lane
        self._advance(callbacks)
        if self._failed.offset == lane.position:
            lane.drop_if_removed()
        if (messages := lane.peek(limit)) is None:
            return False
        offsets = messages.offsets
        if (lead := max(map(self._done, callbacks))) > lane.position:
            readers = [min(callbacks, key=self._done)]
            messages = messages[: bisect.bisect_left(offsets, lead)]
        else:
            # Readers of single messages set the pace, since they can be interrupted.
            readers = [callback for callback in callbacks if not callback.batched] or [callbacks[0]]
        self._served.update(readers)
        failure = (self._give_batch if readers[0].batched else self._give_each)(readers, messages)
        self._advance(callbacks)
        self.delivered += bisect.bisect_left(offsets, lane.position)
        lane.forget_passed()
        return failure or True

    def is_level(self, callbacks: Sequence[Callback]) -> bool:
        return all(self._done(callback) == self.lane.position for callback in callbacks)

    def attempts_at(self, offset: int) -> Attempts:
        if offset != self._failed.offset:
            self._failed = Attempts(offset)
        return self._failed

    def note(self, offset: int, error: str, *, attempt: bool) -> Attempts:
        """Record an error at an unfinished message."""
        attempts = self.attempts_at(offset)
        attempts.count += attempt
        attempts.error = error[:MAX_ERROR_BYTES]
        if attempt and not attempts.stuck:
            attempts.stuck = self._saved_stuck(offset) or Stuck(offset, now_us())
        self.has_news = True
        return attempts

    def pause(self, offset: int, seconds: float) -> None:
        """Have a message that has failed wait, and with it those that must come after it."""
        self._resume_at = steady() + seconds

    def is_paused(self) -> bool:
        """Whether the whole lane waits. Ask before each round."""
        if self._resume_at is not None and self._resume_at <= steady():
            self._resume_at = None
        return self._resume_at is not None

    def has_pauses(self) -> bool:
        """From any thread: whether a message still waits for its next attempt."""
        return (self._resume_at or 0.0) > steady()

    def is_waiting(self) -> bool:
        """Whether it has messages in hand between rounds."""
        return self._resume_at is not None

    def pause_left(self) -> float:
        """The seconds until the next pause ends."""
        return math.inf if self._resume_at is None else self._resume_at - steady()

    def end_pauses(self) -> None:
        self._resume_at = None

    def forget_removed(self) -> None:
        """Stop waiting for a message that has been erased or superseded. Its error may quote it."""
        lane, failed = self.lane, self._failed
        waiting = failed.error and failed.offset == lane.position
        if waiting and is_hole(lane.source.store, lane.lane, lane.position):
            lane.seek(lane.position + 1)
            self.has_news = True
            self.end_pauses()

    def excuse(
        self, excused: Sequence[Callback], position: int, callbacks: Sequence[Callback]
    ) -> None:
        """Let some readers pass the message at `position`, which is now a dead letter."""
        self._ahead.update(dict.fromkeys(excused, position + 1))
        self.has_news = True
        self._advance(callbacks)

    def _done(self, callback: Callback) -> int:
        return max(self._ahead.get(callback, 0), self.lane.position)

    def _advance(self, callbacks: Sequence[Callback]) -> None:
        position = self.lane.position = min(map(self._done, callbacks))
        self._ahead = {key: done for key, done in self._ahead.items() if done > position}

    def _fresh(self, messages: Batch[Any]) -> Batch[Any]:
        return undecoded(messages) if self._decode else messages

    def _give_batch(self, readers: list[Callback], messages: Batch[Any]) -> Failure | None:
        [callback], given = readers, self._fresh(messages[:])
        for index, message in enumerate(given) if self._decode else ():
            try:
                message.value  # noqa: B018 - decodes it, and keeps the value
            except Exception as error:
                if not index:
                    return Failure(callback, messages[:1], error)
                given = given[:index]
                break
        count = len(given)
        try:
            self._batch_offset = messages.offsets[0]
            refuse_coroutine(callback.call(given))
        except BaseException as error:
            return Failure(callback, messages[:count], error)
        finally:
            self._batch_offset = None
        self._ahead[callback] = messages.offsets[count - 1] + 1
        return None

    def _give_each(self, readers: list[Callback], messages: Batch[Any]) -> Failure | None:
        current = self._round = Round(readers, self._decode)
        current.interrupted |= self._stopping
        error = current.run([self._fresh(messages) for _ in readers])
        offset = current.offset
        if offset is None:
            offset = messages.offsets[0]
        finished = readers if error is None else readers[: current.turn]
        self._ahead.update(dict.fromkeys(readers, offset))
        self._ahead.update(dict.fromkeys(finished, offset + 1))
        current.message = None
        if error is None:
            return None
        at = bisect.bisect_left(messages.offsets, offset)
        return Failure(readers[current.turn], messages[at : at + 1], error)

    # Saving.

    def progress(self) -> Progress:
        position = self.lane.position
        return self._progress_at(position, self.lane.missed(position), self._failed)

    def _progress_at(self, position: int, missed: int, failed: Attempts | None) -> Progress:
        count, error, stuck = 0, None, self._saved_stuck(position)
        if failed and failed.offset == position:
            count, error = failed.count, failed.error
        if failed and failed.offset >= position:  # it is later while another reader lags
            stuck = failed.stuck or stuck
        text = self.text_of(Note(error, stuck))
        return Progress(position=position, attempts=count, last_error=text, missed=missed)

    def _saved_stuck(self, offset: int) -> Stuck | None:
        """What an earlier owner has saved, or the subscription while a callback hung."""
        return Note.parse(self.lane.saved.last_error).stuck_at(offset)

    def text_of(self, note: Note) -> str | None:
        """The note as a `last_error`."""
        return note.text()

    def finished_so_far(self, callbacks: Sequence[Callback]) -> Progress:
        """From any thread: the progress up to the message in hand."""
        current = self._round
        in_hand = current.offset or 0
        position = min(
            max(self._done(callback), in_hand if callback in current.readers else 0)
            for callback in callbacks
        )
        return self._progress_at(position, self.lane.missed(position), self._failed)

    def room(self) -> int:
        """How many more messages may be delivered before the next save."""
        lane = self.lane
        return max(1, lane.source.read_batch_size - (lane.position - lane.saved.position))

    def save_is_due(self) -> bool:
        lane = self.lane
        unsaved = self.position - lane.saved.position
        late = steady() - lane.saved_at >= SAVE_INTERVAL
        return unsaved > 0 and (late or unsaved >= lane.source.read_batch_size)

    def state_hooks(self, callbacks: Sequence[Callback]) -> list[Callable[[], object]]:
        """What must succeed before a save. Readers that have left since they were served count."""
        every = dict.fromkeys((*callbacks, *self._served.copy()))
        return [callback.update_state for callback in every if callback.update_state]

    def update_states(self, callbacks: Sequence[Callback]) -> None:
        for update_state in self.state_hooks(callbacks):
            refuse_coroutine(update_state())
        self._served.clear()
