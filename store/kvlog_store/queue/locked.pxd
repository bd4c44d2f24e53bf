cimport cython

cdef object flock, _TRY_LOCK, LOCK_UN, process

@cython.final
cdef class LockedFifo:
    cdef object _path, _mutex, _pid, _fd, _lock, _last_lock, _fifo
    cdef bint _in_use, _closing, _closed

    cpdef run(self, operation, argument)
