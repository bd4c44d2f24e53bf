cimport cython
from libc.stdint cimport int64_t

from kvlog_store.folder.journal.append cimport Appender
from kvlog_store.folder.live cimport Live
from kvlog_store.format.frames cimport Frame

cdef Py_ssize_t ENTRY_BYTES, OPTION_CHANGES

@cython.final
cdef class Lanes:
    cdef readonly Live live
    cdef readonly object journal, path, checkpointer
    cdef readonly list writers, readers, locks
    cdef Appender _appender
    cdef object _timeout, _owner, _syncer, _run, _put, _options
    cdef list _opened, _small_ones, _synced, _unsized
    cdef set _written, _unwoken
    cdef int64_t _checkpoint_at, _tidied_at, _largest, _changes
    cdef bint _durable, _has_complained, _met_full_disk, _uses_reserve

    cpdef options(self)

    @cython.locals(position=int64_t)
    cpdef put(self, Py_ssize_t lane, Frame frame)

    @cython.locals(live=Live)
    cdef _entered(self, Py_ssize_t lane, end)

    cpdef unconfirmed(self)

    @cython.locals(live=Live)
    cpdef confirm(self, mark)
