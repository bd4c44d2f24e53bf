cimport cython
from libc.stdint cimport int64_t

@cython.final
cdef class Request:
    cdef readonly object thread
    cdef readonly bint atomic, counts
    cdef public int64_t accepted, first, stored, counted_to
    cdef public PendingBatch last, failed_in
    cdef public object error

    cpdef count(self, int64_t first_id, int64_t confirmed)

@cython.final
cdef class PendingBatch:
    cdef readonly object sender, key, caller, encoded, leader
    cdef readonly list callers, contents, keys
    cdef readonly dict details, places
    cdef readonly Py_ssize_t count, size
    cdef readonly int64_t first_id
    cdef readonly double due
    cdef readonly bint has_requests, is_written, done
    cdef public object timestamp_us, finished, error
    cdef public list followers, requests, results, framed
    cdef public dict refused, unseen

    cdef list mix_keys(self)
    cpdef key_of(self, Py_ssize_t index)
    cpdef tuple place_of(self, index)

cdef class BatchPointer:
    cdef public PendingBatch batch
    cdef public Py_ssize_t index
    cdef public object message
