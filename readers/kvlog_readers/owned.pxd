cimport cython

from kvlog_readers.calls cimport Run
from kvlog_readers.lane cimport Lane

@cython.final
cdef class Owned:
    cdef readonly Lane lane
    cdef readonly dict served, failed
    cdef public set runs, skips, doomed
    cdef public bint is_fetching, has_had_turn, leaving
    cdef public object suspicion, last_ticket, singly_until, alarm_at, backoff

    cdef conclude(self, Run run, count, verdict)
