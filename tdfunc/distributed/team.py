"""The ranks of one call, and how they agree that the call is valid before any data moves."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tdfunc._torch import transform_level
from tdfunc.distributed.wire import as_bytes, as_tensor
from tdfunc.errors import KeyMismatchError, MismatchError, StoreError
from tdfunc.storage.descriptions import dumps

#: Another rank's error is raised here as the first of these types that it matches.
_ERRORS = (
    *(KeyMismatchError, MismatchError, StoreError),
    *(TypeError, IndexError, ValueError, FileNotFoundError, OSError, RuntimeError),
)


@dataclasses.dataclass
class Notes:
    """A JSON value to tell the other ranks, and afterwards what each of them told."""

    mine: Any = None
    all: Sequence[Any] = ()


class Team:
    """The ranks of a process group, in a call that is described by `call`."""

    def __init__(self, call: str, group: dist.ProcessGroup | None) -> None:
        if dist.get_rank(group) < 0:
            raise ValueError(f"{call}: rank {dist.get_rank()} is not in this group. Call it on the group's ranks only.")
        self.call, self.group = call, group
        self.rank, self.ranks = dist.get_rank(), dist.get_process_group_ranks(group)
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    def carrier(self, kind: str = "cpu") -> torch.device:
        """Where data of this kind of device travels. NCCL takes no CPU tensors, and gloo sends no others."""
        if self._backends.get(kind, "gloo") != "gloo":
            return torch.device(kind)
        return torch.device("cpu" if "cpu" in self._backends else next(iter(self._backends)))

    def check_rank(self, rank: Any) -> None:
        """Refuse a source or destination outside the group."""
        if rank not in self.ranks:
            raise ValueError(f"rank {rank!r} is not among the group's global ranks, {self.ranks}.")

    def pass_json(self, value: Any, move: Callable[[Tensor], Any]) -> Any:
        """`value` on the rank that has one. `move` fills the other ranks' tensor with that rank's."""
        text = None if value is None else as_tensor(dumps(value)).to(self.carrier())
        size = torch.tensor([0 if text is None else len(text)], device=self.carrier())
        move(size)
        text = size.new_empty(int(size), dtype=torch.uint8) if text is None else text
        move(text)
        return json.loads(as_bytes(text))

    def gather(self, data: Tensor, lengths: Sequence[int], kind: str) -> list[Tensor]:
        """Every rank's flat `data`, whose `lengths` are known to all, on a device of this `kind`."""
        rows = data.new_empty(len(lengths), max(lengths))
        if rows.numel():
            # Newer versions of torch have renamed this collective, and warn about its old name.
            all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
            all_gather(rows.view(-1), torch.nn.functional.pad(data, (0, max(lengths) - len(data))), self.group)
        rows = rows.to(kind)  # all at once, since each copy to the host waits for the device
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    def _gather_bytes(self, data: bytes, lengths: Sequence[int]) -> list[bytes]:
        return [as_bytes(row) for row in self.gather(as_tensor(data).to(self.carrier()), lengths, "cpu")]

    def _exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`. Where all are equal, as they mostly are, only digests travel."""
        text = dumps(value)
        stamp = len(text).to_bytes(8) + hashlib.sha256(text).digest()
        stamps = self._gather_bytes(stamp, [len(stamp)] * len(self.ranks))
        if set(stamps) == {stamp}:
            return [value] * len(stamps)
        texts = self._gather_bytes(text, [int.from_bytes(x[:8]) for x in stamps])
        return [json.loads(x) for x in texts]

    @contextlib.contextmanager
    def together(self) -> Iterator[Notes]:
        """Run a block that does no communication. If it raises on one rank, or the calls differ, every rank raises."""
        notes = Notes()
        if transform_level() is not None:
            raise RuntimeError(f"{self.call} cannot run inside vmap or grad. Call it on what they return.")
        try:
            yield notes
        except Exception as error:
            kind = next((i for i, cls in enumerate(_ERRORS) if isinstance(error, cls)), -1)
            self._exchange([self.call, [kind, str(error)], None])
            raise
        calls, errors, notes.all = zip(*self._exchange([self.call, None, notes.mine]), strict=True)
        for rank, call, refusal in zip(self.ranks, calls, errors, strict=True):
            if refusal:
                raise _ERRORS[refusal[0]](f"rank {rank} refused {call}: {refusal[1]}")
        for rank, call in zip(self.ranks, calls, strict=True):
            if call != calls[0]:
                raise MismatchError(
                    f"rank {rank} called {call}, but rank {self.ranks[0]} called {calls[0]}. Make the same calls, in "
                    "the same order, on every rank."
                )

    def compare(self, outlines: Sequence[Mapping[str, str]], remedy: str) -> None:
        """Raise unless all ranks say the same of each place in their trees."""
        first = outlines[0]
        for rank, other in zip(self.ranks, outlines, strict=True):
            if other != first:
                place = next(place for place in {**first, **other} if first.get(place) != other.get(place))
                raise (MismatchError if place in first and place in other else KeyMismatchError)(
                    f"{self.call}: at {place}: rank {rank} has {other.get(place, 'no such key')}, but rank "
                    f"{self.ranks[0]} has {first.get(place, 'no such key')}. {remedy}"
                )


class Pair(Team):
    """This rank and one `peer`, while the rest of the group does something else."""

    def __init__(self, call: str, group: dist.ProcessGroup | None, peer: int) -> None:
        super().__init__(call, group)
        self.check_rank(peer)
        if peer == self.rank:
            raise ValueError(f"{call}: a rank cannot be its own peer. Use tree.clone().")
        self.ranks, self.peer = sorted([self.rank, peer]), peer

    def _exchange(self, value: Any) -> list[Any]:
        return [
            self.pass_json(value, lambda x: dist.send(x, self.peer, self.group))
            if rank == self.rank
            else self.pass_json(None, lambda x: dist.recv(x, self.peer, self.group))
            for rank in self.ranks
        ]


class Alone(Team):
    """A process that has no process group."""

    def __init__(self, call: str) -> None:
        self.call, self.group, self.rank, self.ranks = call, None, 0, [0]

    def _exchange(self, value: Any) -> list[Any]:
        return [value]


def team_or_alone(call: str, group: dist.ProcessGroup | None) -> Team:
    """The ranks of a call that works without a process group too."""
    return Team(call, group) if dist.is_initialized() else Alone(call)
