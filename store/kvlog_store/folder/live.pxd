cimport cython

@cython.final
cdef class Live:
    cdef readonly Py_ssize_t lanes, sizes_at, commits_at, journal_at, journaled_at, entered_at
    cdef readonly bint alone
    cdef readonly object sizes, pid, location, words, hints
    cdef readonly list reached
    cdef public object on_append
    cdef Py_ssize_t _removals_at
    cdef double _busy_until
    cdef object _futex, _commit, _folder, _path, _size, _read_only, _fate, _lock, _known_by
    cdef object _generation, _generations, _ended_generation, _copy

    cpdef saw(self, Py_ssize_t lane, end)
    cpdef end_known(self, Py_ssize_t lane)
    cpdef confirmed(self, Py_ssize_t lane)
    cpdef announce(self, Py_ssize_t lane, end)
    cpdef futex(self)
    cpdef wake_all(self)

    @cython.locals(now=double, busy=bint)
    cpdef wake_readers(self)
