cimport cython
from libc.stdint cimport int64_t

from kvlog_store.format cimport binary
from kvlog_store.format.frames cimport Frame

cdef object _pack_start, _pack_fields, _unpack_entry

@cython.final
cdef class Ring:
    cdef readonly int64_t salt, size, origin

    cpdef int64_t offset(self, int64_t mark) except -1

    @cython.locals(left=int64_t)
    cpdef int64_t after(self, int64_t mark, int64_t size) except -1

@cython.final
cdef class Entry:
    cdef readonly int64_t mark, synced, size, epoch, lane
    cdef readonly Frame frame

@cython.locals(rest=bytes)
cpdef bytes encode_entry(Ring ring, int64_t mark, int64_t synced, epoch, lane, position, Frame frame)

@cython.locals(entry=Entry, frame=Frame, end=Py_ssize_t)
cpdef Entry decode_entry(bytes data, Py_ssize_t at, int64_t salt, int64_t offset)
