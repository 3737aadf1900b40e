"""Trees that change in place: `TensorDict`, tensorclasses and `TensorDictParams`."""
