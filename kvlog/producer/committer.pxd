cimport cython

from kvlog.producer cimport encoding
from kvlog.producer.batch cimport PendingBatch
from kvlog.producer.routing cimport Router
from kvlog_readers cimport messages
from kvlog_store.format cimport frames as framing
from kvlog_store.format.frames cimport Frame

cdef object Body, Message, NO_DETAILS

@cython.final
cdef class Committer:
    cdef Router _router
    cdef object _sender_id, _source, _store, _retention, _conditions, _stamps, _indexes, _own_options
    cdef readonly object context, way
    cdef bint _provisional
    cdef dict _conditional

    @cython.locals(frame=Frame)
    cdef put(self, content, key, details, number)

    cdef bint is_ready(self) except -1
    cpdef commit(self, PendingBatch batch)
    cdef _stamp(self, details)
    cdef _stamp_of(self, PendingBatch batch)
    cdef list _prepare(self, PendingBatch batch)
