cimport cython
from libc.stdint cimport int64_t, uint8_t, uint64_t

ctypedef const uint8_t *Pointer

cdef bint _IN_C
cdef object _unpack_pair, _pack_envelope, _unpack_envelope

@cython.locals(pointer=Pointer)
cpdef bytes cut(bytes data, Py_ssize_t start, Py_ssize_t stop)

@cython.locals(pointer=Pointer, bits=uint8_t, at=Py_ssize_t)
cpdef bint is_ascii(bytes data, Py_ssize_t start, Py_ssize_t stop) except -1

@cython.locals(pointer=Pointer)
cpdef (Py_ssize_t, Py_ssize_t) pair_at(bytes data, Py_ssize_t at) except *

@cython.locals(pointer=Pointer)
cpdef (uint64_t, uint64_t, uint64_t, int64_t, int64_t) envelope_at(
    bytes data, Py_ssize_t at
) except *

@cython.locals(room=uint8_t[40], at=int)
cpdef bytes envelope(uint64_t first, uint64_t second, uint64_t third, int64_t fourth, int64_t fifth)

@cython.locals(low=uint64_t, middle=uint64_t, high=uint64_t)
cdef inline uint64_t _unsigned(Pointer pointer, Py_ssize_t at) except? 0
