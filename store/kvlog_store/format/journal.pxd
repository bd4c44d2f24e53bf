cimport cython
from libc.stdint cimport int64_t, uint64_t

from kvlog_store.format cimport binary
from kvlog_store.format.frames cimport Frame

cdef Py_ssize_t _RING_AT, _FIELDS_AT, _BODY_AT
cdef int64_t _LOW_HALF
cdef uint64_t _LARGEST_NUMBER

@cython.final
cdef class Ring:
    cdef readonly int64_t salt, size, origin
    cdef readonly bytes tag

    cpdef int64_t offset(self, int64_t mark) except -1

    @cython.locals(left=int64_t)
    cpdef int64_t after(self, int64_t mark, int64_t size) except -1

@cython.final
@cython.no_gc
cdef class Entry:
    cdef readonly int64_t mark, synced, size, epoch, lane
    cdef readonly Frame frame

@cython.locals(extent=uint64_t)
cpdef bytes encode_entry(
    Ring ring, int64_t mark, int64_t synced, int64_t epoch, int64_t lane, int64_t position, Frame frame
)

@cython.locals(
    entry=Entry, frame=Frame, end=Py_ssize_t, mark=uint64_t, position=uint64_t, extent=uint64_t,
    timestamp_us=int64_t, history=int64_t,
)
cpdef Entry decode_entry(bytes data, Py_ssize_t at, Ring ring, int64_t offset)
