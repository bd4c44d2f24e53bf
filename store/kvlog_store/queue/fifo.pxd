cimport cython

from kvlog_store.queue cimport state as states

cdef Py_ssize_t _FIRST_SLOT, _SLOT_BYTES
cdef object PHASE, READY, EDITING, MAGIC, COUNT_OFFSET, hash_page
cdef object _unpack_state, _pack_state, _put_slot, _put_count

@cython.final
cdef class Fifo:
    cdef readonly object file
    cdef object _map, _path, _write_page
    cdef tuple _decoded, _counted
    cdef bint _written_through, _in_place

    @cython.locals(slot=Py_ssize_t, slot_at=Py_ssize_t, size=Py_ssize_t)
    cpdef enqueue(self, bytes record)

    @cython.locals(records=list)
    cpdef dequeue(self, _)

    cdef _commit(self, state)

    @cython.locals(records=list)
    cdef list _finished(self, life, page, Py_ssize_t slot)
