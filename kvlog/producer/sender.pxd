cimport cython
from libc.stdint cimport int64_t

from kvlog.producer.batch cimport BatchPointer, PendingBatch, Request
from kvlog.producer.committer cimport Committer

cdef Py_ssize_t MESSAGE_OVERHEAD_BYTES
cdef object MessageFuture, DirectFuture, postponed
cdef set emitting

cdef double _due_of(PendingBatch batch) except? -1

@cython.final
cdef class Sender:
    cdef readonly object id, name, codec, context, lock, commit_lock, confirm_lock
    cdef public bint immediate
    cdef Committer _committer
    cdef PendingBatch _open, _in_flight, _direct, _confirmed
    cdef object _store, _is_accepting, _is_committing, _is_confirming
    cdef object _followers, _failures, _task
    cdef object _acquire, _release, _begin_commit, _end_commit, _thread, _written, _mark
    cdef double _delay, _busy_until
    cdef int64_t _batch_size, _room, _next_id, _looked_at_id
    cdef bint _closed, _scheduled, _buffers, _can_put, _is_putting

    cpdef add(self, content, key, details, Py_ssize_t size)

    @cython.locals(pointer=BatchPointer, held=bint)
    cdef _put(self, content, key, details)

    @cython.locals(batch=PendingBatch)
    cdef _join_direct(self, BatchPointer pointer, mark)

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

    @cython.locals(batch=PendingBatch)
    cdef PendingBatch _new_batch(self, key, caller)

    cpdef bint wait(self, PendingBatch batch, timeout) except -1

    @cython.locals(batch=PendingBatch)
    cpdef conclude(self, future)

    cpdef bint is_locked_here(self) except -1
    cdef bint _is_writing(self) except -1
    cdef _way(self)
    cdef bint _must_not_wait(self) except -1
    cpdef bint hurry(self, PendingBatch batch) except -1

    cdef list _waiting(self)
    cdef _send(self, PendingBatch batch, bint confirm)
    cdef _holding(self, lock, work, PendingBatch batch)

    @cython.locals(batch=PendingBatch)
    cpdef _write(self, PendingBatch goal)

    @cython.locals(batch=PendingBatch)
    cpdef _confirm(self, PendingBatch goal)

    cdef _attempt(self, work, argument)
    cdef _finish(self, PendingBatch batch, error)

    @cython.locals(batch=PendingBatch, due=double)
    cdef double _first_due(self, double now) except? -1

    @cython.locals(batch=PendingBatch)
    cpdef after_fork(self)
