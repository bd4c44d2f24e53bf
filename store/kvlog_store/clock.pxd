cimport cython
from libc.stdint cimport int64_t

cdef object _BUILT_IN

@cython.locals(nanoseconds=int64_t)
cpdef now_us()
