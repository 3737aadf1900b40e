"""Tensors whose memory is a file."""
