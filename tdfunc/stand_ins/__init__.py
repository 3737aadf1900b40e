"""What replaces which of torch's functions under a transform, and when."""
