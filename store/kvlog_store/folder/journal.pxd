cimport cython

from kvlog_store.folder.live cimport Live
from kvlog_store.folder.write_lock cimport WriteLock
from kvlog_store.folder.writer cimport Entry, LaneWriter
from kvlog_store.format cimport journal
from kvlog_store.format.frames cimport Frame

@cython.final
cdef class _Commit(Entry):
    cdef list requests
    cdef dict results
    cdef Py_ssize_t size
    cdef bint entered

@cython.final
cdef class Journal:
    cdef public Py_ssize_t capacity
    cdef readonly object path, locks
    cdef Live _live
    cdef WriteLock _write_lock, _sync_lock
    cdef Py_ssize_t _at
    cdef double _patience, _write_patience, _sync_patience, _retry_at
    cdef object _folder, _reader, _writers, _timeout

    @cython.locals(commit=_Commit, frame=Frame, size=Py_ssize_t)
    cpdef dict commit(self, requests)

    @cython.locals(writer=LaneWriter, at=Py_ssize_t)
    cpdef _write(self, _Commit commit, _b, _c)

    @cython.locals(at=Py_ssize_t, offset=Py_ssize_t, end=Py_ssize_t, ahead=Py_ssize_t, data=bytes)
    cdef _append_entry(self, list runs)

    cdef _file(self, WriteLock lock, salt)

    @cython.locals(live=Live, give_up_at=double)
    cdef bint _wait_for_sync(self, dict ends) except -1

    cdef bint _is_confirmed(self, dict ends) except -1

    @cython.locals(live=Live, at=Py_ssize_t, entered=list)
    cpdef _sync(self, dict ends, _b, _c)
