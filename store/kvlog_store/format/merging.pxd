cimport cython
from libc.stdint cimport uint64_t

from kvlog_store.format cimport binary
from kvlog_store.format cimport frames as framing
from kvlog_store.format.frames cimport Frame

cdef Py_ssize_t _RUN_BYTES, _SMALL_BYTES, _ROW_BYTES, _NIL
cdef bint _IN_C
cdef object _Raw

@cython.locals(made=list, run=_Run, frame=Frame)
cpdef list merged(list frames, bint compress)

cdef _decoded(Frame frame)

@cython.final
cdef class _Run:
    cdef Py_ssize_t size
    cdef list _frames, _senders, _ids, _times, _contents, _keys
    cdef dict _optional, _known
    cdef bytes _head
    cdef object _sender

    @cython.locals(count=Py_ssize_t, shared=Py_ssize_t, size=Py_ssize_t)
    cdef bint add(self, Frame frame, body) except -1

    @cython.locals(
        data=bytes, end=Py_ssize_t, at=Py_ssize_t, start=Py_ssize_t, stop=Py_ssize_t,
        index=Py_ssize_t, key_at=Py_ssize_t, number=uint64_t,
    )
    cdef bint add_single(self, Frame frame) except -1

    @cython.locals(stop=Py_ssize_t, head=bytes)
    cdef bint _learn_sender(self, bytes data) except -1

    cdef _add_row(self, Frame frame, sender, number, content, key)

    @cython.locals(column=list)
    cdef list _column(self, name)

    @cython.locals(keys=list, ids=list)
    cdef _Run finish(self, list made)

@cython.locals(stop=Py_ssize_t)
cdef Py_ssize_t _after_blob(bytes data, Py_ssize_t at) except -1

@cython.locals(start=Py_ssize_t, stop=Py_ssize_t)
cdef Py_ssize_t _after_text(bytes data, Py_ssize_t at) except -1

cdef bytes _blob(bytes data, Py_ssize_t at, Py_ssize_t stop)

@cython.locals(texts=Py_ssize_t)
cdef bint _is_one_mapping(bytes data, Py_ssize_t at, Py_ssize_t end) except -1
