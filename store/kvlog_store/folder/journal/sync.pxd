cimport cython
from libc.stdint cimport int64_t

from kvlog_store.folder.live cimport Live

cdef Py_ssize_t HEAD, RESYNCING, SYNCED, SYNCING

@cython.final
cdef class Syncer:
    cdef readonly object lock
    cdef Live _live
    cdef object _path, _appender, _timeout
    cdef int64_t _stalled_at

    @cython.locals(live=Live, synced=int64_t)
    cpdef sync(self, why, int64_t mark=*)

    @cython.locals(live=Live, head=int64_t)
    cpdef _sync(self, why, int64_t mark)
