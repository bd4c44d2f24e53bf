cimport cython
from libc.stdint cimport int64_t

from kvlog_readers.fetcher cimport Fetcher
from kvlog_readers.progress cimport LaneProgress

@cython.final
cdef class Lane:
    cdef readonly LaneProgress progress
    cdef readonly Fetcher fetcher
    cdef readonly object source, number, start, lease, rows, saved, order, owner_died
    cdef readonly int64_t saved_changes
    cdef public object stuck, known_end
    cdef public bint recovering, released
    cdef object _error, _complaint, _revision, _marker, _style, _fetched_to, _missed, _count
    cdef object _first_revision, _rewrite_id, _writer

    cpdef bint held(self) except -1
    cpdef fetch_wanted(self)
    cpdef tuple want(self)
    cpdef fetch(self, offset, bint is_row)
    cpdef bint fetch_at_hand(self) except -1
    cpdef offer(self, fetched)
    cdef _next(self, Fetcher fetcher)
