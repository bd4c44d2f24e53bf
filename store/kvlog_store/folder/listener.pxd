cimport cython
from libc.stdint cimport int64_t

from kvlog_store.folder.journal.read cimport JournalReader
from kvlog_store.folder.live cimport Live
from kvlog_store.fs cimport syscalls

cdef Py_ssize_t _COMMITS, _SHOWN
cdef double _BUSY_SECONDS, _CROWDED_RATE, _GATHER_SECONDS, _LONGEST_GATHER_SECONDS, _RATE_SECONDS

cdef class Ends:
    cdef readonly Live live
    cdef readonly JournalReader journal
    cdef object _words
    cdef list _seen
    cdef int64_t _commits, _shown, _entries
    cdef double _nap, _rate, _looked_at, _check_at

    @cython.locals(commits=int64_t, shown=int64_t, ends=list, seen=list, lane=Py_ssize_t, now=double)
    cpdef dict grown(self)

    @cython.locals(now=double)
    cpdef sleep(self, double timeout)

@cython.final
cdef class FutexListener:
    cdef object _log
    cdef Ends _ends
    cdef bint _is_woken, _is_sleeping
