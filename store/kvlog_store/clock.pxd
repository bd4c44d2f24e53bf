cpdef now_us()
