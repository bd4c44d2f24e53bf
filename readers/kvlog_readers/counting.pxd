cimport cython
from libc.stdint cimport int64_t

@cython.locals(numbers=int64_t[::1], index=Py_ssize_t)
cpdef ends_of(list values, int64_t end)

@cython.locals(numbers=int64_t[::1], index=Py_ssize_t)
cpdef rising(int64_t start, Py_ssize_t count)
