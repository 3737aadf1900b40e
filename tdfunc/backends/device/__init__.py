"""Running a graph on a GPU: straight pieces compiled by inductor, and loops as replayed CUDA graphs.

`schedule` cuts a graph into instructions over memory that does not move, `pieces` computes and compiles the straight
ones, `capture` records them as CUDA graphs, and `machine` runs them. All but the capture works on a CPU too.
"""
