# build.py is compiled so that it can tell whether it is.
