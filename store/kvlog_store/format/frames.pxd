cimport cython
from libc.stdint cimport int64_t

from kvlog_store.format cimport binary

cdef Py_ssize_t _SMALL_LIMIT, _LONE_BYTES

@cython.final
cdef class Frame:
    cdef public int64_t span, timestamp_us, position
    cdef public object body, place

@cython.locals(exact=bytes)
cdef bint _are_small(list contents) except -1

@cython.locals(count=Py_ssize_t)
cpdef Frame encode_frame(body, timestamp_us, contents=*)

@cython.locals(count=int64_t)
cpdef decode_body(Frame frame)

@cython.locals(start=Py_ssize_t, at=Py_ssize_t, end=Py_ssize_t)
cpdef bytes lone_content(bytes data)
