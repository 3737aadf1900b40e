"""What a description says of nodes and constants, for every format that keeps a tree's structure."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from tdfunc.core.node import Node
from tdfunc.core.packed import is_packed, pack_node
from tdfunc.core.sequence import SEQUENCE_KINDS, as_sequence, sequence_kind
from tdfunc.core.traverse import batch_of, entries_of, with_entries
from tdfunc.keys import MAX_DEPTH, Path
from tdfunc.leaves.constant import Constant
from tdfunc.leaves.shared_values import MetaData
from tdfunc.storage.codec.checks import UnsupportedError, check_node, field, sizes
from tdfunc.storage.codec.values import from_json, to_json
from tdfunc.tree.frozen import FrozenTensorDict
from tdfunc.typing import Names, Shape

#: An entry or an array, as JSON. docs/format.md lists the fields.
Description: TypeAlias = dict[str, Any]


class Record(NamedTuple):
    """What a file says about a tensorclass. tensordict records no `fields`."""

    name: str
    fields: list[str] | None


#: Makes a node from its entries, batch size, names and record, and whether it is the root.
Build: TypeAlias = Callable[[dict[str, Any], Shape, Names | None, Record | None, bool], Node]


def describe_node(node: Any) -> Description:
    """The description of a node, with no entries yet."""
    names = check_node(entries_of(node), batch_of(node), node.names)
    found: Description = {"kind": "tree", "batch_size": list(batch_of(node)), "names": names and list(names)}
    if (kind := sequence_kind(node)) is not None:
        found["sequence"] = kind.__name__
    elif (fields := node._declared_keys()) is not None:
        found["class"] = {"name": type(node).__name__, "fields": fields}
    if is_packed(node):
        found["packed"] = True
    return found | {"entries": {}}


def describe_constant(constant: Constant) -> Description:
    """The description of a constant that is no `UnbatchedTensor`."""
    found = {"kind": "constant", "value": to_json(constant.data)}
    return found | {"metadata": True} if isinstance(constant, MetaData) else found


def build_constant(found: Description) -> Constant:
    """The inverse of `describe_constant`."""
    return (MetaData if "metadata" in found else Constant)(from_json(found["value"]))


def check_stored_depth(depth: int) -> None:
    """Refuse to descend further into a file than a tree may nest."""
    if depth > MAX_DEPTH:
        raise UnsupportedError(f"it nests deeper than the limit of {MAX_DEPTH} levels")


def build_node(found: Description, data: dict[str, Any], build: Build, root: bool) -> Node:
    """The inverse of `describe_node`, given the entries. It leaves packing to `repacked`."""
    batch, record = sizes(found, "batch_size"), None
    if "class" in found:
        record = Record(field(found["class"], "name", str), field(found["class"], "fields", list))
        if not data.keys() <= set(record.fields or ()):
            raise ValueError(f"a {record.name} has a key that is not among its fields")
    node = build(data, batch, check_node(data, batch, found["names"]), record, root)
    if "sequence" not in found:
        return node
    if not all([key.isdecimal() and len(key) < 9 and str(int(key)) == key for key in data]):
        raise ValueError("the keys of a sequence are not positions")
    return as_sequence(node, SEQUENCE_KINDS[field(found, "sequence", str)])


def build_frozen(data: dict[str, Any], batch: Shape, names: Names | None, record: Record | None, root: bool) -> Node:
    """The `Build` of plain frozen trees."""
    return FrozenTensorDict._make(data, batch, names)


def repacked(node: Node, found: Description) -> Node:
    """A frozen tree with those nodes packed that were when it was saved. Packed arithmetic may round differently."""
    if not node._frozen:
        return node
    if found.get("packed"):
        return pack_node(node)
    entries = entries_of(node)
    children = {
        key: repacked(e, found["entries"].get(key, {"entries": {}}))
        for key, e in entries.items()
        if isinstance(e, Node)
    }
    return (
        node if all([entries[key] is e for key, e in children.items()]) else with_entries(node, {**entries, **children})
    )


def entry_at(tree: Description, path: Path) -> Description | None:
    """The description of the entry at `path`, if there is one."""
    found: Any = tree
    for key in path:
        found = found and found.get("entries", {}).get(key)
    return found


def arrays_in(found: Any, path: Path = ()) -> Iterator[tuple[Path, Description]]:
    """Each array in a description, with the key of its leaf. It passes over whatever is malformed."""
    if type(found) is list:
        for item in found:
            yield from arrays_in(item, path)
    elif type(found) is not dict or found.get("kind") == "constant":
        return
    elif type(found.get("file")) is str:
        yield path, found
    elif type(found.get("entries")) is dict:
        for key, entry in found["entries"].items():
            yield from arrays_in(entry, (*path, key))
    else:
        yield from arrays_in([part for part in found.values() if type(part) in (list, dict)], path)
