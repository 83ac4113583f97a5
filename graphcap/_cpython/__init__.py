"""CPython's frames, bytecode and object layout: all that differs between Python versions."""
