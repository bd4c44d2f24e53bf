cimport cython
from libc.stdint cimport int64_t

from kvlog_readers cimport messages
from kvlog_store.format cimport frames as framing
from kvlog_store.format.frames cimport Frame

cdef Py_ssize_t _JOINED_MESSAGES, _JOINED_BYTES

cdef bint _has_delivery_times(body) except -1

@cython.final
cdef class Fetcher:
    cdef readonly object source, lane, position, share_bytes
    cdef readonly list losses
    cdef readonly Py_ssize_t batch_bytes
    cdef readonly bint holding, has_delivery_times
    cdef readonly object epoch
    cdef public object end
    cdef public bint counts_purged, reports_losses
    cdef object _context, _marker, _lag, _period, _reader, _aged_end, _aging, _revision
    cdef list _frames
    cdef bint _too_many

    @cython.locals(
        frame=Frame, frames=list, contents=list, origins=list, filtered=bint,
        position=int64_t, end=int64_t, size=Py_ssize_t,
    )
    cdef _join_frames(self)

    @cython.locals(frame=Frame, frames=list)
    cdef tuple _take(self)

    @cython.locals(contents=list, whole=bint)
    cdef tuple _select(self, Frame frame, body, int64_t start, int64_t stop)

    cdef bint _is_all_wanted(self, Frame frame) except -1
    cdef bint _may_be_wanted(self, Frame frame) except -1
    cpdef next(self)
    cpdef bint refill_at_hand(self) except -1
    cdef _keep(self, list frames)
    cdef bint _refill(self) except -1

    @cython.locals(frame=Frame, size=Py_ssize_t)
    cdef Py_ssize_t _bytes_ahead(self) except -1

    cdef bint _is_old(self, Frame frame) except -1
