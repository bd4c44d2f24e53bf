cimport cython

from kvlog_store.folder.live cimport Live
from kvlog_store.folder.tail cimport Tail
from kvlog_store.folder.write_lock cimport WriteLock
from kvlog_store.format.frames cimport Frame

cdef class Entry:
    cdef readonly list runs
    cdef readonly dict ends

@cython.final
cdef class LaneWriter:
    cdef Live _live
    cdef WriteLock _lock
    cdef object _files, _journal, _timeout, _rewind, _size_at, _options, _limit, _step_us
    cdef bint _appended

    cpdef append(self, request, Entry entry=*)

    @cython.locals(tail=Tail, live=Live, frame=Frame, lane=Py_ssize_t, sparse=bint, fields=list)
    cpdef _append(self, request, list offsets, Entry entry, bint durable=*)

    cdef _end(self, Tail tail)

    @cython.locals(tail=Tail, live=Live)
    cdef Tail _catch_up(self)
