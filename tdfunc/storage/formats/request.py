"""What the reader of any format is asked for."""

from typing import NamedTuple

from tdfunc.storage.codec.descriptions import Build


class Request(NamedTuple):
    """How to open a path."""

    build: Build
    #: Whether writes into the tensors are to reach the files.
    shared: bool = False
    allow_pickle: bool = False
    #: Whether the files inside a folder may be links.
    follow: bool = False
