cimport cython
from libc.stdint cimport int64_t

from kvlog_store.folder.live cimport Live
from kvlog_store.format cimport journal
from kvlog_store.format.frames cimport Frame
from kvlog_store.format.journal cimport Entry, Ring

@cython.final
cdef class Backlog:
    cdef readonly list frames, marks
    cdef object _summed

    @cython.locals(count=Py_ssize_t)
    cpdef Py_ssize_t count_before(self, mark) except -1

    @cython.locals(last=Frame)
    cpdef Py_ssize_t index_of(self, int64_t position, Py_ssize_t count) except -1

    @cython.locals(frame=Frame, frames=list, end=int64_t, index=Py_ssize_t)
    cpdef list after(self, position, Py_ssize_t count)

    @cython.locals(frame=Frame)
    cpdef seek(self, position, Py_ssize_t count, timestamp_us)

    @cython.locals(frame=Frame, end=int64_t, newest_us=int64_t, size=int64_t)
    cpdef summary(self, filed, Py_ssize_t count, path)

@cython.final
cdef class _Read:
    cdef object key
    cdef int64_t start, end
    cdef dict lanes

    @cython.locals(backlog=Backlog)
    cdef add(self, Entry entry, Ring ring)

@cython.final
cdef class JournalReader:
    cdef readonly Live live
    cdef readonly object path, own
    cdef object _older, _lock, _synced
    cdef readonly int64_t entries
    cdef _Read _read

    @cython.locals(live=Live, read=_Read)
    cpdef tuple backlogs(self, bint unconfirmed)

    @cython.locals(live=Live, read=_Read, backlog=Backlog)
    cpdef list at_hand(self, Py_ssize_t lane, position)

    @cython.locals(live=Live, lanes=dict, backlog=Backlog, frame=Frame, lane=Py_ssize_t, end=int64_t)
    cpdef list ends(self)

    @cython.locals(read=_Read)
    cpdef forget(self)

    @cython.locals(live=Live)
    cdef _confirmed(self)

    @cython.locals(read=_Read)
    cdef _Read _recovered(self, key)

    @cython.locals(read=_Read, ring=Ring, kept=Backlog)
    cdef _Read _follow(self, key, int64_t goal)

    @cython.locals(entry=Entry, before=int64_t)
    cdef bint _take_own(self, _Read read, Ring ring, int64_t goal) except -1

    @cython.locals(entry=Entry, data=bytes, at=Py_ssize_t, mark=int64_t, stop=int64_t, offset=int64_t)
    cdef bint _take(self, _Read read, Ring ring, int64_t goal) except -1
