cimport cython

from kvlog.producer cimport encoding
from kvlog.producer.batch cimport PendingBatch
from kvlog.producer.routing cimport Router

@cython.final
cdef class Committer:
    cdef Router _router
    cdef object _sender_id, _source, _store, _retention, _conditions, _stamps, _indexes
    cdef bint _provisional
    cdef dict _conditional

    cdef commit(self, PendingBatch batch)
    cdef _stamp(self, PendingBatch batch)
    cdef list _prepare(self, PendingBatch batch)
