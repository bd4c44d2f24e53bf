"""The parts of one log's copy, with its last failure and its report."""

from collections.abc import Iterator
from concurrent.futures import Executor

from kvlog.copying.link import Link
from kvlog.copying.markers import MarkerCopy
from kvlog.copying.mirror import Mirror
from kvlog.copying.report import CopiedLog
from kvlog_store.backoff import Backoff
from kvlog_store.clock import Deadline
from kvlog_store.errors import ConfigError, KvlogError, UnsupportedFormatError


class LogCopy:
    def __init__(self, link: Link, head: "LogCopy | None", background: Executor) -> None:
        self.link, self.markers, self.mirror = link, MarkerCopy(link), Mirror(link, background)
        self.name = link.name
        self.head = head
        """For a dead-letter log, the first of its family."""
        self.error: KvlogError | None = None
        self.retry, self.backoff = Deadline(0), Backoff(0.05, 1.0)
        self.steps: Iterator[None] | None = None

    @property
    def is_left_out(self) -> bool:
        return bool(self.head and isinstance(self.head.error, ConfigError))

    @property
    def problem(self) -> str | None:
        return str(self.error) if self.error else self.mirror.problem or self.markers.problem

    @property
    def notes(self) -> list[str]:
        link = self.link
        return [*link.notes, *link.other_options, *filter(None, self.markers.notes.values())]

    def step(self) -> bool:
        """One append. False once there is no more to make."""
        self.steps = self.steps or self.link.copy_messages()
        for _ in self.steps:
            return True
        self.steps = self.error = None
        self.backoff.reset()
        return False

    def close(self) -> None:
        self.steps = None
        self.markers.forget()
        self.mirror.forget()
        self.link.close()

    def report(self, held_back_by: str | None, *, is_gone: bool) -> CopiedLog:
        link, missed, markers = self.link, sum(self.link.missed), self.markers
        notes = [f"{missed} messages left the source before they could be copied"] * bool(missed)
        notes += self.notes
        notes += ["it has gone from the source; its copy stays"] * is_gone
        problem, is_behind = self.problem, bool(markers.places) and not markers.is_placed
        if is_behind and held_back_by:
            notes += [f"its markers stay as they were until log {held_back_by!r} is copied too"]
        elif is_behind:
            problem = problem or "other logs kept coming and going; copy its markers again"
        return CopiedLog(
            name=self.name,
            messages=link.messages,
            missed=missed,
            markers=tuple(name for name, note in markers.notes.items() if not (note or is_behind)),
            notes=tuple(notes),
            keeps_cursors=link.keeps_cursors,
            error=problem,
            unsupported=problem if isinstance(self.error, UnsupportedFormatError) else None,
        )
