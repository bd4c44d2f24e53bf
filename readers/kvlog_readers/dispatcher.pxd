cimport cython
from libc.stdint cimport int64_t

from kvlog_readers.calls cimport Call, Chore, Run
from kvlog_readers.lane cimport Lane
from kvlog_readers.owned cimport Owned
from kvlog_readers.progress cimport LaneProgress
from kvlog_store cimport clock
from kvlog_store.fs cimport syscalls

@cython.final
cdef class Dispatcher:
    cdef readonly object lock, options, saver, delivered
    cdef readonly dict lanes, calls
    cdef public object callbacks, attention, waiters
    cdef public bint stopping, abandoned, dozing, turn_is_over
    cdef object _group, _on_error, _retries, _listener, _ready, _chores, _suspect, _barrier
    cdef list _alarms, _short_of_room
    cdef set _large
    cdef dict _running_keys
    cdef double _listening_until
    cdef int64_t _slots, _limit, _batch_size
    cdef bint _by_key, _by_lane, _decode

    cpdef look_at(self, Owned owned)

    @cython.locals(owned=Owned)
    cpdef next(self)

    @cython.locals(lane=Lane, progress=LaneProgress, now_us=int64_t, steady_us=int64_t, room=int64_t)
    cdef _task_of(self, Owned owned)

    @cython.locals(run=Run)
    cdef _run_of(self, Owned owned, messages, callbacks, bint is_suspect)

    cdef _start(self, Owned owned, Run run)
    cdef _stir(self)
    cdef _limit_memory(self, Owned owned)
    cdef _free_room(self, Owned owned)
    cdef _rest(self, Owned owned)
    cdef _listening(self)

    @cython.locals(owned=Owned)
    cpdef _on_listened(self, Chore chore)

    cdef _on_run(self, Owned owned, Run run)
    cdef _conclude(self, Owned owned, Run run, count, verdict)
