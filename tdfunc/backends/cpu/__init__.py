"""Compiling a graph for the CPU into one C++ function, loops included.

After `simplifying`, `lowering` turns steps into `statements`, with `pointwise` and `rules` for the single operations.
`passes` drops copies and merges kernels, and `members` shares independent members among threads. `source` writes the
result as C++, `building` compiles that, and `program` runs it. An operation that has no lowering is called through
torch, so every graph compiles.
"""
