"""Opening a store, and making an empty one."""

from typing import Any, Literal, TypeVar, overload

from tdfunc.core.batch import as_batch
from tdfunc.core.node import Node
from tdfunc.core.rows import expand_to
from tdfunc.core.traverse import batch_of
from tdfunc.mutable.facade import Mutable
from tdfunc.mutable.tensordict import TensorDict
from tdfunc.records.tensorclass import TensorClass, is_tensorclass
from tdfunc.storage import formats
from tdfunc.storage.decode import Request
from tdfunc.storage.files import absolute
from tdfunc.storage.mapped_tensor import Mode, is_writing
from tdfunc.storage.mapped_trees import Builder, Place, classes_in
from tdfunc.storage.saving import Exists, as_given, check_exists, create_store
from tdfunc.tree.frozen import FrozenTensorDict, freeze
from tdfunc.typing import BatchSize, Device, FilePath

T = TypeVar("T", bound=Node)
Record = TypeVar("Record", bound=TensorClass)
Mapped = TypeVar("Mapped", bound=Mutable)


@overload
def load(
    path: FilePath, mode: Mode = ..., *, cls: type[T], allow_pickle: bool = ..., follow_links: bool = ...
) -> T: ...
@overload
def load(path: FilePath, mode: Mode, cls: type[T], *, allow_pickle: bool = ..., follow_links: bool = ...) -> T: ...
@overload
def load(
    path: FilePath, mode: Literal["r"] = ..., cls: None = ..., *, allow_pickle: bool = ..., follow_links: bool = ...
) -> FrozenTensorDict: ...
@overload
def load(
    path: FilePath, mode: Literal["r+"], cls: None = ..., *, allow_pickle: bool = ..., follow_links: bool = ...
) -> TensorDict: ...
def load(
    path: FilePath,
    mode: Mode = "r",
    cls: type[Node] | None = None,
    *,
    allow_pickle: bool = False,
    follow_links: bool = False,
) -> Node:
    """Map a store without reading its data, or open a file of another format.

    >>> tdfunc.save(tdfunc.freeze({"x": torch.zeros(3)}, [3]), "zeros")
    >>> tdfunc.load("zeros", mode="r+")[1] = {"x": 5.0}
    >>> tdfunc.load("zeros")["x"].tolist()
    [0.0, 5.0, 0.0]

    Args:
        path: A store; one of tensordict's directories or `.tdz` archives; a `.safetensors` file, or a folder or index
            of shards. A `.parquet`, `.arrow`, `.h5`, `.hdf5`, `.npz` or `.pt` file is read into memory.
        mode: `"r"` gives a frozen tree, and never changes the files. `"r+"` gives a locked `TensorDict`, or
            tensorclass, whose in-place writes reach them.
        cls: The type of the result: a tensorclass, `TensorDict` or `FrozenTensorDict`. By default a stored tensorclass
            becomes the class that is defined with its name and fields, or a plain tree if none is. Several raise.
        allow_pickle: Read the pickled values in tensordict's stores and in `.npz` and `.pt` files, which can run any
            code.
        follow_links: Read a folder whose files are links, as in a model hub's cache.

    Returns:
        The tree, with its tensors on the CPU. If a tuple, a list or a tensor was saved, that comes back.
    """
    shared = is_writing(mode)
    plain: Any = TensorDict if shared else FrozenTensorDict
    if cls is not None and not (isinstance(cls, type) and issubclass(cls, Node)):
        raise TypeError(f"cls is a tensorclass, TensorDict or FrozenTensorDict, not {cls!r}.")
    if cls is not None and not is_tensorclass(cls):
        plain = FrozenTensorDict if cls._frozen else TensorDict
    if shared and follow_links:
        raise ValueError("follow_links is for reading, since others may share the files that links lead to.")
    build = Builder(plain, cls, writable=shared and not (cls and cls._frozen))
    real, request = absolute(path), Request(build, shared, allow_pickle, follow_links)
    tree: Any = formats.open_path(real, formats.format_of(real), request)
    return as_given(tree if tree._frozen else tree._opened(Place(real, (), shared)))


@overload
def allocate(  # type: ignore[overload-overlap]
    path: FilePath | None, like: Record, batch_size: BatchSize, *, sparse: bool = ..., exists: Exists = ...
) -> Record: ...
@overload
def allocate(
    path: FilePath | None, like: object, batch_size: BatchSize, *, sparse: bool = ..., exists: Exists = ...
) -> TensorDict: ...
def allocate(
    path: FilePath | None, like: object, batch_size: BatchSize, *, sparse: bool = False, exists: Exists = "error"
) -> object:
    """A zeroed store for many rows, as a locked `TensorDict` or tensorclass whose in-place writes reach the files.

    >>> buffer = tdfunc.allocate("buffer", like={"obs": torch.ones(4), "reward": 1.0}, batch_size=[1000])
    >>> buffer[7] = {"obs": torch.ones(4), "reward": 2.0}
    >>> tdfunc.load("buffer")["reward"][6:9]
    tensor([0., 2., 0.])

    Args:
        path: A folder, as for `tdfunc.save`. `None` makes a temporary store.
        like: One row, as a tree or as what `tdfunc.freeze` takes. Its constants are kept. Columns and ragged rows are
            refused, since they cannot be written in place.
        batch_size: The dims to put in front of those of `like`.
        sparse: Take disk space only as rows are written. If the disk is full then, the process dies of `SIGBUS`.
        exists: What to do if the folder holds a store: raise an `"error"`, `"replace"` it, or `"open"` it as it is,
            which raises unless its tensors have just these keys, dtypes and shapes.

    Returns:
        The writable tree.
    """
    row = like if isinstance(like, Node) else freeze(like, copy=False)
    rows = expand_to(row, batch_of(row), as_batch(batch_size) + batch_of(row))
    build = Builder(TensorDict, known=classes_in(row), writable=True)
    check_exists(exists)
    folder = None if path is None else formats.folder_for(path, exists)
    tree: Any = create_store(rows, folder, build, exists, blank=True, sparse=sparse)
    return tree._opened(Place(folder, (), True))


def memmap(data: Mapped, prefix: FilePath | None = None, copy_existing: bool = False, **options: Any) -> Mapped:
    """tensordict's function for `data.memmap`: save a tree, and map the result for writing.

    >>> tdfunc.memmap(tdfunc.TensorDict(x=torch.zeros(3)), "mapped").is_memmap()
    True

    Args:
        data: A `TensorDict` or a tensorclass.
        prefix: The folder. By default the store is a temporary one.
        copy_existing: Copy the leaves that are mapped for writing from somewhere else, rather than raise.
        options: Those of `TensorDict.memmap`.

    Returns:
        A locked tree whose in-place writes reach the files.
    """
    return Mutable.memmap(data, prefix, copy_existing, **options)


def load_memmap(prefix: FilePath, device: Device | None = None, **options: Any) -> TensorDict:
    """tensordict's function for `TensorDict.load_memmap`.

    >>> tdfunc.save({"x": torch.zeros(3)}, "mapped")
    >>> tdfunc.load_memmap("mapped").is_locked
    True

    Args:
        prefix: What `tdfunc.load` takes.
        device: Read the tensors onto this device.
        options: Those of `TensorDict.load_memmap`.

    Returns:
        A locked `TensorDict`, or the stored tensorclass, whose in-place writes reach the files if those are writable.
    """
    return TensorDict.load_memmap(prefix, device, **options)
