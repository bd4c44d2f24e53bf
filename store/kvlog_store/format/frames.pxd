cimport cython
from libc.stdint cimport int64_t

cdef Py_ssize_t _SMALL_LIMIT, _PREFIX_BYTES, _MARK, _COMPRESSED, _MERGED
cdef object _decode

@cython.final
@cython.no_gc
cdef class Frame:
    cdef public int64_t span, timestamp_us, position
    cdef public object body, place

    cdef bint _has(self, Py_ssize_t flag) except -1
    cpdef disorder_after(self, newest_us)
    cdef tuple _times(self)

@cython.locals(data=bytes)
cdef Py_ssize_t _low_flags(Frame frame) except -2

@cython.locals(merged=bint)
cdef Py_ssize_t _head_bytes(Frame frame) except -1

@cython.locals(exact=bytes)
cdef bint _are_small(list contents) except -1

@cython.locals(count=Py_ssize_t)
cpdef Frame encode_frame(body, timestamp_us, contents=*)

@cython.locals(count=int64_t)
cpdef decode_body(Frame frame)

@cython.locals(
    earliest_us=int64_t, newest_us=int64_t, disorder_us=int64_t, time_us=int64_t, numbers=dict
)
cpdef tuple encode_merged(body, list senders, list times, timestamp_us=*)

cpdef id_of(body, Py_ssize_t index)

cpdef time_of(frame_timestamp_us, body, index)

cpdef sender_of(body, index)
