cimport cython
from posix.stat cimport struct_stat
from posix.time cimport timespec
from posix.types cimport off_t

cdef extern from "sys/file.h":
    int _c_flock "flock"(int fd, int operation)

cdef extern from "unistd.h":
    Py_ssize_t _c_pwrite "pwrite"(int fd, const char *data, size_t size, off_t offset)
    off_t _c_lseek "lseek"(int fd, off_t offset, int whence)
    int _c_access "access"(const char *path, int mode)
    int _c_close "close"(int fd)
    Py_ssize_t _c_pread "pread"(int fd, char *room, size_t size, off_t offset)

cdef extern from "time.h":
    int _C_MONOTONIC "CLOCK_MONOTONIC"
    int _c_clock_gettime "clock_gettime"(int clock, timespec *now)

cdef extern from "fcntl.h":
    int _c_open "open"(const char *path, int flags)

cdef extern from "sys/stat.h":
    int _c_stat "stat"(const char *path, struct_stat *status)

cdef extern from *:
    """
    #ifdef __linux__
    #include <sys/syscall.h>
    #include <unistd.h>
    static long kvlog_futex(size_t address, int wake, unsigned number, double seconds) {
        struct timespec limit = {(time_t) seconds, (long) ((seconds - (time_t) seconds) * 1e9)};
        long failed;
        if (wake)
            return syscall(SYS_futex, address, 1, number) < 0 ? errno : 0;
        Py_BEGIN_ALLOW_THREADS
        failed = syscall(SYS_futex, address, 0, number, &limit) < 0 ? errno : 0;
        Py_END_ALLOW_THREADS
        return failed;
    }
    #else
    #define kvlog_futex(address, wake, number, seconds) ENOSYS
    #endif
    """
    long _c_futex "kvlog_futex"(size_t address, bint wake, unsigned number, double seconds)

cdef bint _IN_C

cpdef long futex(size_t address, bint wake, unsigned number, double seconds) except -1

cpdef int flock(int fd, int operation) except -2

@cython.locals(done=Py_ssize_t)
cpdef Py_ssize_t pwrite(int fd, bytes data, off_t offset) except -1

cdef bint _is_hurried() except -1

@cython.locals(encoded=bytes)
cpdef open_existing(path, flags)

@cython.locals(room=bytearray, done=Py_ssize_t)
cpdef read(fd, size, offset)

@cython.locals(now=timespec[1])
cpdef double seconds() except? -1

@cython.locals(found=off_t)
cpdef size(int fd)

cpdef bint has_entry(bytes path) except -1

@cython.locals(status=struct_stat[1])
cpdef tuple identity(bytes path)
