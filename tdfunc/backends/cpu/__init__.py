"""Compiling a graph for the CPU into one C++ function, loops included.

`lowering` turns steps into `statements`, with `pointwise` and `rules` for the single operations. `passes` drops copies
and merges kernels, and `members` shares independent members among threads. `source` writes the result as C++, and
`program` builds and runs that. An operation that has no lowering is called through torch, so every graph compiles.
"""
