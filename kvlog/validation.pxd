cimport cython

cpdef encode_content(value, codec)
cpdef check_key(key)
cpdef check_details(headers, event_time, partition, deliver_at=*)
cdef bytes _utf8(text, what)

@cython.locals(size=Py_ssize_t, encoded_name=bytes, encoded=bytes)
cdef _take_mapping(details, headers)

cdef Py_ssize_t _within_limit(Py_ssize_t size) except -1
