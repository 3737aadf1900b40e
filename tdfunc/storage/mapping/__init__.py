"""Tensors whose memory is a file, and how they go to other processes."""

from tdfunc.storage.mapping import sending  # noqa: F401 (it registers its reducers)
