# C types for fragments.py.
