cimport cython
from libc.stdint cimport int64_t

from kvlog_store.folder.journal.crowd cimport Crowd
from kvlog_store.folder.live cimport Live
from kvlog_store.fs cimport syscalls

cdef Py_ssize_t COMMITS, HEAD, RESYNCING, SYNCED, SYNCING
cdef int64_t _NOW
cdef double _LOOK_SECONDS

@cython.final
cdef class Syncer:
    cdef readonly object lock
    cdef Live _live
    cdef Crowd _crowd
    cdef object _path, _appender, _timeout
    cdef int64_t _stalled_at

    @cython.locals(
        live=Live, synced=int64_t, commits=int64_t, before=int64_t, give_up_at=double, pause=double
    )
    cpdef sync(self, why, int64_t mark=*)

    @cython.locals(live=Live, head=int64_t)
    cpdef _sync(self, why, int64_t mark)
