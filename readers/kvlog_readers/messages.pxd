cimport cython
from libc.stdint cimport int64_t

from kvlog_store.format cimport frames as framing
from kvlog_store.format.frames cimport Frame

@cython.final
cdef class Origin:
    cdef readonly int64_t timestamp_us, position, attempt
    cdef readonly object body, context
    cdef public object values
    cdef list keys

@cython.locals(origin=Origin)
cpdef Origin origin_of_frame(Frame frame, body, context)

@cython.locals(offset=int64_t, distance=int64_t)
cdef int64_t _index_of(message, Origin origin) except? -1

@cython.locals(origin=Origin, offset=int64_t)
cpdef _key_of(message)

cdef _id_of(message, Origin origin)

cdef _timestamp_of(message, Origin origin)

cdef _sender_of(message, Origin origin)

@cython.locals(origin=Origin)
cpdef tuple sort_key(message)
