cimport cython
from libc.stdint cimport int64_t

from kvlog_readers.messages cimport Origin
from kvlog_store.format cimport binary

@cython.final
cdef class RecordReader:
    cdef readonly int64_t items_left
    cdef bytes _data
    cdef int64_t _at, _end

    @cython.locals(
        contents=list, times=list, keys=list, tombstones=list, headers=list, key=bytes, value=bytes,
        index=int64_t, size=int64_t, start=int64_t, delta=int64_t, last_delta=int64_t,
        pairs=int64_t,
    )
    cpdef read(self, int64_t count, base_ms)

    @cython.locals(pairs=list, name=bytes, value=bytes)
    cdef list _headers(self, int64_t count, int64_t index)

    cdef int _take_items(self, int64_t count) except -1

    @cython.locals(size=int64_t)
    cdef bytes _blob(self)

    @cython.locals(at=int64_t, number=int64_t, shift=int64_t, byte=int64_t)
    cdef int64_t _varint(self) except? -2

cdef _checked_time(base_ms, delta_ms, int64_t index)

@cython.final
cdef class RecordWriter:
    cdef readonly bytearray data
    cdef readonly int64_t base_ms, latest_ms
    cdef Origin _origin
    cdef bytes _key
    cdef list _keys, _text_headers, _raw_headers, _times, _tombstones, _distances
    cdef bint _has_headers

    @cython.locals(
        origin=Origin, count=Py_ssize_t, index=Py_ssize_t, base_offset=int64_t, offset=int64_t,
        time_us=int64_t, time_ms=int64_t, size=int64_t, key=bytes, value=bytes, headers=bytearray,
        deleted=bint,
    )
    cpdef Py_ssize_t write(self, list contents, list origins, offsets, int64_t room) except -1

    cdef _turn_to(self, Origin origin)

    @cython.locals(data=bytearray)
    cdef bytearray _headers_at(self, Py_ssize_t index)

@cython.locals(rest=int64_t, size=int64_t)
cdef int64_t _varint_size(int64_t number) except -1

cdef int64_t _blob_size(bytes blob) except -1

@cython.locals(rest=int64_t)
cdef int _put_varint(bytearray data, int64_t number) except -1

cdef int _put_blob(bytearray data, bytes blob) except -1
