cimport cython
from libc.stdint cimport int64_t, uint64_t

from kvlog_store.fs cimport syscalls

cdef Py_ssize_t _SYNCED, _RESYNCED

@cython.final
cdef class Live:
    cdef readonly Py_ssize_t lanes, ends_at, filed_at, sizes_at
    cdef readonly bint read_only
    cdef bint _is_written_through
    cdef const uint64_t[::1] _readable
    cdef uint64_t[::1] _writable
    cdef readonly object pid, location, folder, words
    cdef readonly list reached
    cdef public object on_append
    cdef double _busy_until
    cdef object _futex, _commit, _path, _size, _fate, _held, _known_by, _copy
    cdef object _generation, _restores, _doubted, _first_stamp

    cpdef int64_t word(self, Py_ssize_t index) except? -1
    cpdef store(self, Py_ssize_t index, uint64_t value)
    cpdef hint(self, Py_ssize_t index, uint64_t value)
    cpdef saw(self, Py_ssize_t lane, end)
    cpdef int64_t synced(self) except -1
    cpdef int64_t confirmed(self) except -1
    cpdef filed(self, Py_ssize_t lane)
    cpdef bint is_running(self) except -1
    cpdef futex(self)
    cpdef wake_all(self)

    @cython.locals(now=double)
    cpdef wake_readers(self)
