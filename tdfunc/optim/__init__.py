"""Pure optimizers."""
