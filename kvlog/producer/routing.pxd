cimport cython

from kvlog.producer.batch cimport PendingBatch, Request

@cython.final
cdef class Router:
    cdef Py_ssize_t _partitions, _buckets, _keyless
    cdef bint _one_lane
    cdef object _hash
    cdef list _next_bucket

    @cython.locals(routes=list)
    cpdef list route(self, PendingBatch batch)

    cdef _partition_of(self, key)
    cdef _lane_of(self, PendingBatch batch, index, keyless=*)
    cpdef lane_of(self, key, details, keyless)

    @cython.locals(groups=list, group=list)
    cdef list _by_partition(self, PendingBatch batch, span)
