from kvlog_store.fs cimport syscalls

cdef unsigned _EVERYONE
