from kvlog.producer cimport bulk
from kvlog.producer.sender cimport Sender

cdef Py_ssize_t MAX_CONTENT_BYTES
cdef const unsigned char[::1] unforked
cdef object check_key

cdef Sender _sender_of(handle)
