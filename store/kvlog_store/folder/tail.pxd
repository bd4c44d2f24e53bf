cimport cython

from kvlog_store.format cimport fragments, metadata

cdef object _QUEUE_METADATA, _STATE, _SPARE_STATE, _WRITE_PAGE

@cython.final
cdef class Tail:
    cdef readonly object path, header, watermark, synced, fd
    cdef readonly bint sealed
    cdef public object generation
    cdef bytearray _page
    cdef bytes _known
    cdef object _filled, _identity, _map

    cpdef bint is_current(self) except -1
    cpdef peek(self)
    cpdef bint refresh(self) except -1
    cpdef append(self, frames, bint durable)
    cdef _publish(self, watermark, synced)
    cdef _page_at(self, watermark)
