cimport cython

@cython.final
cdef class WriteLock:
    cdef public object file
    cdef readonly object path
    cdef object _what, _live, _pid, _keeping, _mutex, _is_held_here, _lock
    cdef bint _kept
    cdef double _trusted_until

    cpdef run_with(self, operation, a, b, c, timeout, bint appends)
