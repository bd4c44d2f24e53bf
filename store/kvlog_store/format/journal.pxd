cdef object _encode, _hash

cpdef bytes encode_entry(salt, offset, synced, runs)
