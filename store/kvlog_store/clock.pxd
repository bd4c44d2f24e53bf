cimport cython
from libc.stdint cimport int64_t

@cython.locals(nanoseconds=int64_t)
cpdef now_us()
