cimport cython

from kvlog.producer.batch cimport Request
from kvlog.producer.sender cimport Sender

@cython.locals(request=Request)
cpdef add_many(Sender sender, contents, key, details)

cdef _future_of(Sender sender, Request request)

@cython.locals(extra=Py_ssize_t)
cdef _accept_each(Sender sender, values, key, details, Request request)

@cython.locals(size=Py_ssize_t, count=Py_ssize_t, overhead=Py_ssize_t, room=Py_ssize_t)
cdef _accept_chunks(Sender sender, items, key, details, Request request)
