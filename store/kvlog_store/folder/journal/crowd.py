"""Lets the writers that one sync has released join the next.

Writers that come straight back otherwise fall into two groups, each of which writes while the
other's sync runs. That takes twice the syncs. So after a *streak* of crowded syncs, the next starts
only once as many writers have had a *turn* as the last has released, or once they are overdue.

Its words of `live` are hints: whatever they hold, a sync is put off by milliseconds at most.
"""

from kvlog_store.folder import live as words
from kvlog_store.folder.live import Live
from kvlog_store.fs import syscalls

_TURNS, _SYNCED_TURNS, _RELEASED = words.TURNS, words.SYNCED_TURNS, words.RELEASED
_GOAL, _UNTIL, _TIMED_GOAL, _STREAK = words.GOAL, words.GOAL_UNTIL, words.TIMED_GOAL, words.STREAK
_CROWD, _LEAST_STREAK = 3, 8
_PATIENCE_IN_SYNCS, _LONGEST_SECONDS = 3, 0.001


class Crowd:
    def __init__(self, live: Live) -> None:
        self._live = live
        self._timed_goal = self._turns = 0
        self._began = 0.0

    def pause(self, longest: float) -> float:
        """How long to sleep before a sync. One waiter keeps the time; the rest get `longest`."""
        live = self._live
        goal = live.word(_GOAL)
        if (missing := goal - live.word(_TURNS)) <= 0:
            return 0.0
        left = live.word(_UNTIL) / 1e6 - syscalls.seconds()
        if not 0 < left <= _LONGEST_SECONDS:
            if 2 * missing >= live.word(_RELEASED):  # they do not come straight back
                live.hint(_STREAK, 0)
            return 0.0
        if live.word(_TIMED_GOAL) == goal and goal != self._timed_goal:
            return longest
        live.hint(_TIMED_GOAL, goal)
        self._timed_goal = goal
        return left

    def before_sync(self) -> None:
        self._turns, self._began = self._live.word(_TURNS), syscalls.seconds()

    def after_sync(self) -> None:
        live, now = self._live, syscalls.seconds()
        turns, released = live.word(_TURNS), max(0, self._turns - live.word(_SYNCED_TURNS))
        streak = live.word(_STREAK) + 1 if released + turns - self._turns >= _CROWD else 0
        patience = min(_PATIENCE_IN_SYNCS * (now - self._began), _LONGEST_SECONDS)
        live.hint(_SYNCED_TURNS, self._turns)
        live.hint(_RELEASED, released)
        live.hint(_STREAK, min(streak, _LEAST_STREAK))
        live.hint(_UNTIL, int((now + patience) * 1e6))
        live.hint(_GOAL, turns + released if streak >= _LEAST_STREAK else 0)
