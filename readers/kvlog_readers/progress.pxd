cimport cython
from libc.stdint cimport int64_t

@cython.final
cdef class LaneProgress:
    cdef readonly int64_t unread, wanted
    cdef readonly bint wants_row, in_order
    cdef readonly object rows
    cdef public bint has_more
    cdef public int64_t changes, most_kept, most_kept_bytes
    cdef int64_t _kept_bytes, _run_from, _now_us, _steady_us, _at
    cdef bint _ranges, _by_key, _yields
    cdef object _unread, _recalled
    cdef dict _kept, _groups, _lines
    cdef set _rowless, _moving
    cdef list _admitted, _later

    cpdef take(self, int64_t now_us, int64_t steady_us, int64_t limit, bint whole)
    cpdef offer(self, fetched)
    cdef _take_new(self, int64_t limit)
    cdef bint _is_held(self) except -1
    cdef _take_range(self, fetched, batch, int64_t limit)
    cdef _advance(self, int64_t at)
    cdef bint _admit(self, offset, job, origin) except -1
    cdef _hold(self, offset, group)
    cdef _unkeep(self, offset)
    cpdef done(self, run, int64_t count)
    cpdef remove(self, offset)
    cpdef let_go(self, offset)
    cpdef row_of(self, offset)
    cpdef bint is_dry(self) except -1
    cpdef int64_t unread_bytes(self) except -1
    cpdef wait_us(self, now_us=*, steady_us=*)
