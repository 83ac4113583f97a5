"""CPython's frames, bytecode and object layout: all that differs between Python versions."""

from graphcap._cpython.startup import check_interpreter

check_interpreter()
