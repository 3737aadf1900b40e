"""Noticing a traced function that seeds or rewinds torch's generator, which no step of a graph would repeat."""

import torch

from tdfunc import _torch
from tdfunc.transforms.jit.errors import CannotTrace

_REASON = "it draws from a torch.Generator, or from one that it seeds or rewinds. Use a key from tdfunc.random instead"


class GeneratorWatch:
    """A `with` block around a trace, which leaves the global generator as it found it.

    Traced draws are fake, and would not move the generator. This moves it for each, so that setting it to any state,
    even to the one that it had at the start, shows.
    """

    def __enter__(self) -> None:
        self._start, self._has_drawn = torch.get_rng_state(), False
        self._advance()

    def _advance(self) -> None:
        with _torch.plain_kernels(), _torch.without_transforms():
            torch.rand((), device="cpu")
            self._expected = torch.get_rng_state()

    def _is_untouched(self) -> bool:
        with _torch.plain_kernels(), _torch.without_transforms():
            return torch.equal(torch.get_rng_state(), self._expected)

    def note_draw(self, generator: torch.Generator | None) -> None:
        """Called for each random operation, with the generator that it was given."""
        self._has_drawn = True
        if generator is not None or not self._is_untouched():
            raise CannotTrace(_REASON)
        self._advance()

    def __exit__(self, kind: object, *_: object) -> None:
        is_untouched = self._is_untouched()
        if is_untouched or self._has_drawn:  # or else another thread has drawn meanwhile
            torch.set_rng_state(self._start)
        if self._has_drawn and not is_untouched and kind is None:
            raise CannotTrace(_REASON)
