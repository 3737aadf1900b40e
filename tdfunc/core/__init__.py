"""The node, its leaf kinds, and every pure operation on it."""
