"""`jit`: tracing a function into a graph, and running that graph. docs/architecture.md has an overview."""
