cimport cython

from kvlog.producer.batch cimport PendingBatch
from kvlog_store.format cimport frames as framing

cdef Py_ssize_t _FRAME_BYTES, _SEARCHED_FRAME_BYTES, _FRAME_MESSAGES

@cython.locals(limit=Py_ssize_t, small=bint)
cpdef tuple encode_batch(PendingBatch batch, list routes, sender_id)

cdef _frame(PendingBatch batch, indexes, sender_id, bint one_key)
cpdef make_body(PendingBatch batch, indexes, sender_id, bint one_key)
cpdef with_details(body, list details)
cdef list _column(list values, absent)
cdef list _pick_details(dict details, indexes)
cdef list _pick(list column, indexes)
