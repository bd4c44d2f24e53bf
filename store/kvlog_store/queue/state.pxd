cpdef commit(mapped, state, bint written_through)
