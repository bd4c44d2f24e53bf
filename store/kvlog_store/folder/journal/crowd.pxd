cimport cython
from libc.stdint cimport int64_t

from kvlog_store.folder.live cimport Live
from kvlog_store.fs cimport syscalls

cdef Py_ssize_t _TURNS, _SYNCED_TURNS, _RELEASED, _GOAL, _UNTIL, _TIMED_GOAL, _STREAK
cdef int64_t _CROWD, _LEAST_STREAK
cdef double _PATIENCE_IN_SYNCS, _LONGEST_SECONDS

@cython.final
cdef class Crowd:
    cdef Live _live
    cdef int64_t _timed_goal, _turns
    cdef double _began

    @cython.locals(live=Live, goal=int64_t, missing=int64_t, left=double)
    cpdef double pause(self, double longest) except? -1

    cpdef before_sync(self)

    @cython.locals(
        live=Live, now=double, turns=int64_t, released=int64_t, streak=int64_t, patience=double
    )
    cpdef after_sync(self)
