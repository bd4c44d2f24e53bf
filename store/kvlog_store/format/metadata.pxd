cimport cython

cdef object _checksum, _new, _pack_state, _pack_queue_metadata

cpdef bytes encode_state(watermark, synced, generation, sealed)
cpdef bytes encode_queue_metadata(watermark)
cdef _checked(data, Py_ssize_t offset, Py_ssize_t size)

@cython.locals(values=tuple)
cpdef decode_state_copy(data, offset)
cpdef decode_state(data, path)
