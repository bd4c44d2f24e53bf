cdef class Chore:
    cdef readonly object result, error, then
    cdef object _work

cdef class Call:
    cdef public object callbacks, error, message, thread
    cdef public bint interrupted, is_reported

cdef class StateUpdate(Call):
    pass

cdef class Run(Call):
    cdef public object messages, offsets, row, culprit, key, size
    cdef public bint is_accused
    cdef object _count, _served
    cdef bint _decode, _is_plain

    cpdef bint is_simple(self) except -1
    cpdef own_copy(self, messages)
    cpdef finished(self, bint is_over)
    cdef _passed(self, bint is_over)
