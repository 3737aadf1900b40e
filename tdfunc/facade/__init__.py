"""Mutation: `TensorDict` and tensorclasses. Every pure method comes from the core."""
