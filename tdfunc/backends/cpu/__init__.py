"""Compiling a graph for the CPU into one C++ function, loops included.

`lowering` turns steps into statements, `fusion` merges those, `source` writes them as C++, and `program` runs that.
An operation that has no lowering is called through torch from there, so every graph compiles.
"""
