"""Trees that change in place: `TensorDict`, and the mixins that it shares with tensorclasses."""
