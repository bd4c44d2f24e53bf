cimport cython

from kvlog_store.folder.live cimport Live

cdef object steady, unforked, _TRY_LOCK, LOCK_UN

@cython.final
cdef class LogLock:
    cdef readonly object path, journal, is_held_here
    cdef Live _live
    cdef object _mutex, _acquire, _release, _lock, _files
    cdef bint _kept
    cdef double _trusted_until
