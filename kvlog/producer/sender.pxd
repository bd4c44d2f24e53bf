cimport cython
from libc.stdint cimport int64_t

from kvlog.producer.batch cimport BatchPointer, PendingBatch, Request
from kvlog.producer.committer cimport Committer

cdef Py_ssize_t MESSAGE_OVERHEAD_BYTES
cdef object MessageFuture

cdef double _due_of(PendingBatch batch) except? -1

@cython.final
cdef class Sender:
    cdef readonly object id, name, codec, context, lock, commit_lock
    cdef public bint immediate
    cdef Committer _committer
    cdef PendingBatch _open, _in_flight
    cdef object _store, _is_accepting, _is_committing, _followers, _failures, _to_wake, _task
    cdef object _acquire, _release
    cdef double _delay
    cdef int64_t _batch_size, _room, _next_id, _looked_at_id
    cdef bint _closed, _scheduled

    @cython.locals(
        batch=PendingBatch, pointer=BatchPointer, keys=list, index=Py_ssize_t, count=Py_ssize_t
    )
    cpdef accept(self, content, key, details, Py_ssize_t size, caller)

    @cython.locals(batch=PendingBatch, keys=list, first=Py_ssize_t, count=Py_ssize_t)
    cpdef PendingBatch accept_many(
        self, list contents, key, details, Py_ssize_t size, Request request, encoded=*
    )

    @cython.locals(batch=PendingBatch)
    cpdef bint has_room(self, Py_ssize_t size) except -1

    cpdef check_open(self)
    cpdef checked(self, details)
    cpdef check_keyless(self)

    @cython.locals(batch=PendingBatch)
    cdef PendingBatch _open_batch(self, key, caller)

    cpdef bint wait(self, PendingBatch batch, timeout) except -1

    @cython.locals(batch=PendingBatch)
    cpdef confirm(self, future)

    cpdef bint is_locked_here(self) except -1
    cdef bint _must_not_wait(self) except -1
    cpdef bint hurry(self, PendingBatch batch) except -1

    @cython.locals(current=PendingBatch, failed=Py_ssize_t, count=Py_ssize_t)
    cdef _send(self, PendingBatch batch)

    cdef Py_ssize_t _finish(self, PendingBatch batch, error) except -1

    @cython.locals(batch=PendingBatch, due=double)
    cdef double _first_due(self, double now) except? -1

    @cython.locals(batch=PendingBatch)
    cpdef after_fork(self)
