cimport cython
from libc.stdint cimport int64_t, uint64_t

from kvlog_store.format cimport binary
from kvlog_store.format.frames cimport Frame

cdef Py_ssize_t PAGE_BYTES, COUNT_OFFSET, MAX_RECORD_BYTES, MAGIC
cdef Py_ssize_t _HEAD_BYTES, _PIECE_BYTES, _MAX_SLOTS, _SPILL_PIECES
cdef Py_ssize_t _WHOLE, _FIRST, _MIDDLE, _LAST
cdef uint64_t MAX_POSITION
cdef object _pack_fields, _pack_head, _pack_slot, _new_watermark

@cython.locals(frame=Frame, finished=list, slots=Py_ssize_t, used=Py_ssize_t, room=Py_ssize_t)
cpdef tuple pack(bytearray tail, watermark, frames)

@cython.locals(end=Py_ssize_t)
cdef Py_ssize_t _put(bytearray page, Py_ssize_t slot, Py_ssize_t used, bytes fragment) except -1

@cython.locals(slots=Py_ssize_t, used=Py_ssize_t, slots_at=Py_ssize_t, cut=bytearray)
cpdef bytearray cut_page(page, watermark, path)

@cython.final
cdef class Walk:
    cdef int64_t _page, _passed_page
    cdef Py_ssize_t _slot, _passed_slot
    cdef object _read_pages, _path, _end
    cdef bytes _chunk
    cdef int64_t _last_page, _footing_by, _position, _newest_us, _walked
    cdef Py_ssize_t _span, _used, _base, _slots

    @cython.locals(frame=Frame, page=int64_t, slot=Py_ssize_t, size=Py_ssize_t)
    cpdef bint take(self, list frames, int64_t start, stop, Py_ssize_t room, place_of) except -1

    @cython.locals(
        chunk=bytes, body=object, frame=Frame, at=Py_ssize_t, stop=Py_ssize_t, kind=Py_ssize_t,
        first_page=int64_t, checksum=uint64_t, found=uint64_t, position=uint64_t, span=uint64_t,
        timestamp_us=int64_t, newest_us=int64_t,
    )
    cdef Frame _next_frame(self)

    @cython.locals(offset=Py_ssize_t, size=Py_ssize_t)
    cdef Py_ssize_t _take_fragment(self) except -1

    @cython.locals(pieces=list, at=Py_ssize_t)
    cdef _join(self, first)

    cdef _spill(self, list pieces, spilled, first_page)

    @cython.locals(chunk=bytes, base=Py_ssize_t, slots=Py_ssize_t)
    cdef bint _find_fragment(self, list pieces) except -1

    cdef _read(self)

    @cython.locals(chunk=bytes, base=Py_ssize_t, stop=Py_ssize_t, count=Py_ssize_t)
    cdef bint _pass_middle_pages(self, list pieces) except -1
