cimport cython
from libc.stdint cimport int64_t

from kvlog_store.folder.live cimport Live
from kvlog_store.folder.log_lock cimport LogLock
from kvlog_store.format cimport journal
from kvlog_store.format.frames cimport Frame
from kvlog_store.format.journal cimport Entry, Ring

cdef object disk
cdef Py_ssize_t TURNS, ENTRY_BYTES, EPOCH, HEAD, SALT, SHOWN, START, WRITING

@cython.locals(ring=Ring, entry=Entry, data=bytes)
cdef _resync(Live live, fd, why)

@cython.final
cdef class Appender:
    cdef readonly LogLock lock
    cdef public bint durable
    cdef readonly int64_t mark
    cdef Live _live
    cdef Ring _ring
    cdef object _keep, _drop_kept
    cdef int64_t _filled

    @cython.locals(position=int64_t, entry=Entry)
    cpdef int64_t put(self, Py_ssize_t lane, Frame frame) except -2

    @cython.locals(live=Live)
    cdef int64_t _next(self, Py_ssize_t lane) except -2

    @cython.locals(live=Live)
    cdef bint _has_room(self, int64_t size) except -1

    @cython.locals(
        live=Live, ring=Ring, mark=int64_t, data=bytes, offset=int64_t, size=int64_t, done=int64_t
    )
    cdef _enter(self, Py_ssize_t lane, int64_t position, Frame frame)

    cdef _publish(self, Py_ssize_t lane, int64_t end, int64_t head)

    @cython.locals(live=Live)
    cdef _catch_up(self)

@cython.locals(frame=Frame, size=Py_ssize_t)
cpdef Py_ssize_t size_of(frames) except -1
