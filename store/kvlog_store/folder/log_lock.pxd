cimport cython

from kvlog_store.folder.live cimport Live
from kvlog_store.fs cimport syscalls

cdef const unsigned char[::1] unforked
cdef int _TRY_LOCK, LOCK_UN
cdef object process

@cython.final
cdef class LogLock:
    cdef readonly object path, journal, is_held_here
    cdef Live _live
    cdef object _mutex, _acquire, _release, _lock, _files
    cdef int _fd
    cdef bint _kept, _by_paths
    cdef double _trusted_until
