"""From a Python function to a graph, and to the Python state on which that graph depends."""
