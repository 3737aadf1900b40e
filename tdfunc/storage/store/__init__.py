"""The store: a manifest that names one generation of files. Replacing the manifest is the one step that commits."""

import contextlib
import math
import os
import re
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tdfunc._extras import require
from tdfunc.core.node import Node
from tdfunc.errors import StoreError
from tdfunc.storage import system
from tdfunc.storage.codec.arrays import Array, check_space, new_file, npy_header, write_array
from tdfunc.storage.codec.checks import MAX_MANIFEST_BYTES, Build, check_folder, field, load_json, reading
from tdfunc.storage.codec.decode import Decoder
from tdfunc.storage.codec.encode import Encoder
from tdfunc.storage.codec.values import dumps
from tdfunc.storage.mapping.regions import Region, scratch_regions
from tdfunc.storage.mapping.tensor import map_tensor
from tdfunc.typing import Shape

VERSION = 1
MANIFEST = "manifest.json"
_DRAFT = "manifest.draft"
#: The name ends in the number of arrays, so that it tells just which files a save made, even one that was killed.
_GENERATION = re.compile(r"tdfunc-[0-9a-f]{16}-([0-9]{1,5})")


def check_version(manifest: dict[str, Any], path: str) -> None:
    """Refuse a description that this release cannot be sure to understand."""
    if manifest.get("format") != "tdfunc":
        raise StoreError(f"{path} is not the manifest of a tdfunc store.")
    if field(manifest, "version", int) != VERSION:
        raise StoreError(
            f"{path} has format version {manifest['version']}, and this tdfunc reads version {VERSION}. Upgrade tdfunc."
        )


def _read_manifest(folder: str) -> dict[str, Any]:
    manifest = load_json(path := folder + os.sep + MANIFEST)
    with reading(path):
        check_version(manifest, path)
        if not _GENERATION.fullmatch(field(manifest, "generation", str)):
            raise ValueError(f"it names the folder {manifest['generation']!r}, which is outside its own generations")
    return manifest


def _sweep(folder: str, own: str) -> None:
    """Delete the files that saves made and the manifest does not name. What stays now, a later save deletes.

    With no manifest, any generation but this save's `own` may be the only copy of a tree.
    """
    current = _read_manifest(folder)["generation"] if os.path.lexists(os.path.join(folder, MANIFEST)) else None
    for name in os.listdir(folder):
        match, path = _GENERATION.fullmatch(name), os.path.join(folder, name)
        if match and (name != current if current else name == own) and not os.path.islink(path):
            for file in [_DRAFT, *[f"{i}.npy" for i in range(int(match[1]))]]:
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(path, file))
            with contextlib.suppress(OSError):
                os.rmdir(path)


@contextlib.contextmanager
def _bar(total: int, shown: bool) -> Iterator[Callable[[int], Any]]:
    if shown:
        with require("tqdm.auto", "progress").tqdm(total=total, unit="B", unit_scale=True, desc="save") as bar:
            yield bar.update
    else:
        yield int


def _commit(folder: str, generation: str, arrays: list[Array], text: bytes, sparse: bool, advance: Any) -> None:
    if not sparse:
        check_space(folder, arrays)
    manifest = os.path.join(folder, MANIFEST)
    os.mkdir(inner := os.path.join(folder, generation))
    for i, array in enumerate(arrays):
        with new_file(os.path.join(inner, f"{i}.npy"), manifest) as file:
            file.write(npy_header(array.dtype, array.shape))
            write_array(file, array, sparse, advance)
    with new_file(draft := os.path.join(inner, _DRAFT), manifest) as file:
        file.write(text)
    for path in (inner, folder, os.path.dirname(folder)):
        with contextlib.suppress(PermissionError):  # the parent need not be ours to read
            system.sync_folder(path)
    os.replace(draft, manifest)
    system.sync_folder(folder)


def write_store(
    encoder: Encoder, folder: str, build: Build | None = None, sparse: bool = False, progress: bool = False
) -> Any:
    """Replace the store in `folder`, all or nothing. With `build`, open it for writing before another writer can."""
    generation = f"tdfunc-{secrets.token_hex(8)}-{len(encoder.arrays)}"
    manifest = {"format": "tdfunc", "version": VERSION, "generation": generation, "tree": encoder.description}
    if len(text := dumps(manifest)) > MAX_MANIFEST_BYTES:
        raise ValueError(
            f"the keys and constants need a manifest of {len(text)} bytes, and the limit is {MAX_MANIFEST_BYTES}. "
            "Store large values as tensors or with tdfunc.column."
        )
    with _bar(sum([array.nbytes for array in encoder.arrays]), progress) as advance:
        os.makedirs(folder, exist_ok=True)
        with system.locked(os.path.join(folder, "tdfunc.lock")):
            try:
                _sweep(folder, generation)
            except StoreError as error:
                raise FileExistsError(
                    f"{os.path.join(folder, MANIFEST)} is not a version {VERSION} manifest, so it is not replaced. "
                    "Remove it, or save to another folder."
                ) from error
            try:
                _commit(folder, generation, encoder.arrays, text, sparse, advance)
            finally:
                _sweep(folder, generation)
            return build and _open(folder, manifest, True, build)


def temporary_store(encoder: Encoder, build: Build, sparse: bool = False) -> Node:
    """A writable tree in one file with no name."""
    regions = scratch_regions(encoder.arrays, sparse)
    return Decoder(lambda i, dtype, shape: map_tensor(regions[i], dtype, shape), build).node(encoder.description)


def _open(folder: str, manifest: dict[str, Any], shared: bool, build: Build) -> Node:
    path, inner = folder + os.sep + MANIFEST, folder + os.sep + manifest["generation"]

    def fetch(number: int, dtype: torch.dtype, shape: Shape) -> Tensor:
        header = npy_header(dtype, shape)
        region = Region(f"{inner}{os.sep}{number}.npy", len(header), math.prod(shape) * dtype.itemsize, shared, path)
        return map_tensor(region, dtype, shape, header)

    check_folder(inner)
    with reading(path):
        return Decoder(fetch, build).node(field(manifest, "tree", dict))


def open_store(folder: str, shared: bool, build: Build) -> Node:
    """Map every leaf of one generation. If a writer deletes it meanwhile, start again with the new one."""
    manifest = _read_manifest(folder)
    while True:
        try:
            return _open(folder, manifest, shared, build)
        except FileNotFoundError:
            old, manifest = manifest, _read_manifest(folder)
            if manifest["generation"] == old["generation"]:
                raise
