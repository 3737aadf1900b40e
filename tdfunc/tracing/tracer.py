"""Tracing: running a function on fake tensors, which have shapes but no values, while its operations are recorded."""

import bisect
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tdfunc import _torch
from tdfunc.core.packed import own_views
from tdfunc.graph import operations
from tdfunc.graph.replay import ReplayedProgram
from tdfunc.graph.steps import (
    Buffer,
    Call,
    Graph,
    Origin,
    Step,
    View,
    is_dense,
    map_arguments,
    pruned,
    tensors_among,
    without_draws,
)
from tdfunc.leaves.plain import is_plain_tensor
from tdfunc.tracing import context, refusals
from tdfunc.tracing.effects import any_member, emit
from tdfunc.tracing.python_state import Watch
from tdfunc.tracing.recorder import Recorder, buffer_like, declaring_its_writes, draws
from tdfunc.tracing.refusals import user_line
from tdfunc.tracing.scope import Scope
from tdfunc.tracing.torch_function_mode import RowViews, TracedFunctions
from tdfunc.tracing.wrappers import at_level

aten = torch.ops.aten
#: Operations whose result is zero if one of this many first arguments is.
_ZERO_FACTORS = {aten.mul.Tensor: 2, aten.div.Tensor: 1}


class Tracer(Recorder):
    """One trace.

    Args:
        decompositions: For some operations, a function that does the same with simpler ones.
        watch: Follows the Python state that the traced code uses.
    """

    def __init__(self, decompositions: Mapping[Any, Callable[..., Any]], watch: Watch) -> None:
        super().__init__()
        self.decompositions, self.watch = decompositions, watch
        self._fake = _torch.Faker()
        self.row_views = RowViews(self.buffer_of)
        self.scope = self.root = Scope(self, None)
        self.steps = self.root.steps
        #: For each input of the graph, its placeholder; and the real tensor, unless it is an argument.
        self.inputs: dict[Buffer, tuple[Tensor, Tensor | None]] = {}
        #: The inputs that the traced code made itself, from Python values or NumPy arrays, as they were then.
        self._constants: dict[Buffer, Tensor] = {}
        #: The storages that stand for a NumPy array's memory.
        self._shared_with_arrays = WeakIdKeyDictionary()
        #: What stands for torch's zero tensors, such as the tangents of constants.
        self._exact_zeros: set[Buffer | None] = set()
        #: The line that made the autograd nodes up to each number.
        self._node_origins = [(_torch.next_node_number(), Origin())]
        #: By storage, the tensors for which it `may_be_one`; and the storages whose twin has been written into.
        self._twins, self._outdated = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A block whose operations are traced."""
        caches_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # a cast that was made in one scope is not there in the next
        context.current.tracer = self
        try:
            with torch.autograd.set_multithreading_enabled(False), own_views():
                with context.setting("steps", ()), self, TracedFunctions(self):
                    yield
            for buffer, values in self._constants.items():  # such a tensor shares an array, which may have been reused
                placeholder, real = self.inputs[buffer]
                if real is not None and not real.is_meta and not torch.equal(real, values):
                    self.inputs[buffer] = placeholder, values
        finally:
            context.current.tracer = None
            torch.set_autocast_cache_enabled(caches_casts)

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        """A block whose steps go into `scope`, whose parent is the present one."""
        outer, self.scope, self.steps = self.scope, scope, scope.steps
        try:
            with own_views():
                yield scope
        finally:
            self.scope, self.steps = outer, outer.steps

    @contextlib.contextmanager
    def users_code(self) -> Iterator[None]:
        """A block for a function of the user's that tdfunc calls, which may be from inside a backward pass."""
        with _torch.with_function_modes():
            with contextlib.nullcontext() if _torch.is_open(TracedFunctions) else TracedFunctions(self):
                yield

    def origin(self) -> Origin:
        node = _torch.running_node()
        if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
            return user_line()
        at = bisect.bisect_right(self._node_origins, _torch.node_number(node), key=lambda each: each[0])
        return self._node_origins[at][1]._replace(is_backward=True) if at < len(self._node_origins) else user_line()

    def _note_new_nodes(self) -> None:
        """Autograd makes an operation's nodes before the operation arrives here."""
        if (number := _torch.next_node_number()) > self._node_origins[-1][0]:
            self._node_origins.append((number, self.origin()))

    def may_be_one(self, result: Tensor, other: Tensor) -> None:
        """Note that outside `jit` the result of a loop or branch may be `other` itself. In the graph it is a copy."""
        result, other = at_level(result, 0), at_level(other, 0)
        with _torch.without_function_modes():
            for one, twin in [(result, other), (other, result)]:
                self._twins.setdefault(one.untyped_storage(), []).append(twin)

    def view(self, x: Tensor) -> View:
        if self._outdated and x.untyped_storage() in self._outdated:
            raise _write_into_twin()
        return super().view(x)

    def tensor_for(self, buffer: Buffer, scope: Scope | None = None) -> Tensor:
        """A new fake tensor that stands for `buffer`."""
        x = self._fake.empty(buffer.shape, buffer.strides, buffer.dtype, buffer.device)
        with _torch.without_function_modes():
            self.bind(x, buffer)
            (scope or self.scope).note(x)
        return x

    def take_steps(self) -> list[Step]:
        """The steps of the outermost scope so far, which then starts afresh."""
        steps = self.steps[:]
        self.steps.clear()
        return steps

    def plain_view(self, x: Tensor) -> View:
        """The present values of the plain tensor inside `x`, which may be closed over."""
        with _torch.without_function_modes():
            plain = at_level(x, 0)
            return self.view(plain if _torch.is_fake(plain) else self.root.capture(plain))

    def note_input(self, placeholder: Tensor, real: Tensor | None = None) -> None:
        """Make a placeholder of the outermost scope an input of the graph."""
        self.inputs[self.view(placeholder).buffer] = placeholder, real

    def is_placeholder(self, x: Tensor) -> bool:
        """Whether `x` itself stands for an input of the graph."""
        return any(x is placeholder for placeholder, _ in self.inputs.values())

    def check_plain(self, real: Tensor) -> None:
        """Give up on a tensor that is more than its elements."""
        if _torch.is_fake(real):
            raise refusals.refusal(
                "a tensor is used that an earlier trace left behind", "Return such tensors rather than storing them."
            )
        if not is_plain_tensor(real):
            raise refusals.CannotTrace(f"it uses a {type(real).__name__} with the layout {real.layout}")

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            result = self._fake.run(op, args, kwargs, may_try=not context.current.wants_only_shapes)
        except Exception as error:
            raise _explained(error, op) from None
        if any(x.layout != torch.strided for x in tensors_among(result)):
            raise refusals.CannotTrace(f"{op} gives a tensor that is not dense")
        return result

    def _adopt(self, x: Tensor) -> Buffer:
        self.check_plain(x)
        raise AssertionError("real tensors are replaced before they are recorded")

    def _before_write(self, x: Tensor) -> None:
        if not self.scope.may_write(x):
            raise refusals.refusal(
                "the body of a loop, a branch or a checkpoint writes into a tensor that it was given or closes over",
                "Write into a clone() and return that, or pass a TensorDict, which may be written into. For a module's "
                "buffers, use nn.call_with_state.",
            )
        if x.untyped_storage() in self._shared_with_arrays:
            raise refusals.CannotTrace("it writes into a tensor that shares a NumPy array's memory. Clone it first")
        for twin in self._twins.get(x.untyped_storage(), ()):
            if not self.scope.may_write(twin) or self.root.is_input(twin) or self.root.is_input(x):
                raise _write_into_twin()
            self._outdated[twin.untyped_storage()] = True

    def _own(self, x: Tensor, buffer: Buffer) -> Tensor:
        is_laid_out = x.stride() == buffer.strides and x.nbytes == x.untyped_storage().nbytes()
        if not is_laid_out or x.is_conj() or self.buffer_of(x) is not None:
            return self.tensor_for(buffer)
        self.bind(x, buffer)
        self.scope.note(x)
        return x

    def _constant(self, value: Tensor) -> Tensor:
        """A tensor that the traced code made from Python values, as `torch.tensor` does."""
        source = self.plain_view(value)
        with _torch.plain_kernels(), _torch.without_transforms():
            self._constants[source.buffer] = value.clone()
        constant = self.tensor_for(self.add(operations.copy, (source,), buffer_like(value)))
        if not value.untyped_storage().resizable():
            self._shared_with_arrays[constant.untyped_storage()] = True
        return constant

    def known_values(self, x: Tensor) -> Tensor | None:
        """The values of a traced tensor, if they follow from constants alone, as those of `torch.arange` do."""
        view, scope = self.plain_view(x), self.scope
        steps = scope.steps
        while scope.parent is not None:
            scope = scope.parent
            steps = scope.steps + steps
        sources, needed = [], {view.buffer}
        for step in reversed(without_draws(steps)[0]):  # `pruned` alone keeps every while loop, and loops that check
            if not needed.isdisjoint(step.results):
                sources.append(step)
                needed.update(read.buffer for read in step.reads())
        steps, needed = pruned(sources[::-1], [view])
        inputs = list(needed - {result for step in steps for result in step.results})
        if not all(buffer in self._constants for buffer in inputs):
            return None
        with _torch.without_transforms():
            return ReplayedProgram(Graph(inputs, steps, [view]))([self._constants[buffer] for buffer in inputs])[0]

    def _record_or_compute(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record an operation. One whose result or shape depends on values runs now, if those are known."""
        if draws(op, args, kwargs):
            self.watch.note_draw(_torch.named_arguments(op, args, kwargs).get("generator"))
        try:
            return self.record(op, args, kwargs)
        except refusals.NeedsValues as error:
            message = str(error)
        known = map_arguments(lambda x: self._require_known(x, message), Tensor, (args, kwargs))
        with _torch.plain_kernels():
            result = op(*known[0], **known[1])
        return map_arguments(self._constant, Tensor, result)

    def _require_known(self, x: Tensor, message: str) -> Tensor:
        if (values := self.known_values(x)) is None:
            raise RuntimeError(message)
        return values

    def _with_gaps(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """An empty tensor whose strides are not dense, as a view of a buffer. Its maker will rely on those strides."""
        span = 1 + sum([(size - 1) * stride for size, stride in zip(*args[-2:], strict=True)])
        memory = self.record(op, (*args[:-2], [span], [1]), kwargs)
        return self.strided(memory, *args[-2:])

    def strided(self, memory: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        """A fake tensor in the memory of another, of which autograd does not know that it is a view."""
        return self._run(aten.as_strided.default, (memory, shape, strides), {})

    def _anomaly_check(self, is_nan: Tensor) -> Tensor:
        """What `torch.autograd.detect_anomaly` asks of each gradient, put off until there are values."""
        message = f"{_torch.running_node().name()} returned nan values, inside tdfunc.jit at {self.origin()}"

        def fail() -> None:
            raise RuntimeError(message)

        emit(operations.Effect("failure", fail), [], self.origin(), only_if=any_member(is_nan))
        return self._constant(torch.zeros((), dtype=torch.bool, device="cpu"))

    def _exact_zero(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Zeros whose products are zero even with infinity. torch's own kind turns into meta tensors in a trace."""
        zeros = self.record(aten.zeros.default, args, kwargs)
        self._exact_zeros.add(self.buffer_of(zeros))
        return zeros

    def _is_exact_zero(self, value: object) -> bool:
        return isinstance(value, Tensor) and self.buffer_of(value) in self._exact_zeros

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.watch.paused(), _torch.without_function_modes():
            return self._dispatch(op, args, kwargs or {})

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.prim.device.default and _torch.is_fake(args[0]):
            return args[0].device
        if op is torch.ops.prim.device.default or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            return args[0] if _torch.is_fake(args[0]) else self._constant(args[0])
        if op.overloadpacket is aten.set_ and context.current.vmaps:  # torch calls it on a view for each member
            raise refusals.refusal("set_ is used under vmap, where it has no effect", "Use copy_, or a new tensor.")
        self._note_new_nodes()
        given = args[0] if args else None
        args, kwargs = map_arguments(lambda x: x if _torch.is_fake(x) else self.root.capture(x), Tensor, (args, kwargs))
        if op is aten._is_all_true.default:
            self.steps.append(Call(operations.require_true, (self.view(args[0]),), {}, [], False, self.origin()))
            return self._constant(torch.ones((), dtype=torch.bool, device="cpu"))
        if op is aten._is_any_true.default and torch.is_anomaly_enabled() and _torch.running_node() is not None:
            return self._anomaly_check(args[0])
        if op is aten._efficientzerotensor.default:
            return self._exact_zero(args, kwargs)
        if self._exact_zeros and any(map(self._is_exact_zero, args[: _ZERO_FACTORS.get(op, 0)])):
            product = self._run(op, args, kwargs)
            return self._exact_zero((product.shape,), {"dtype": product.dtype, "device": product.device})
        if op in (aten.empty_strided.default, aten.new_empty_strided.default) and not is_dense(*args[-2:]):
            return self._with_gaps(op, args, kwargs)
        op = declaring_its_writes(op, args)
        with self:
            result = self.decompositions[op](*args, **kwargs) if op in self.decompositions else NotImplemented
            if result is NotImplemented and _torch.is_composite(op):
                result = op.decompose(*args, **kwargs)
        if result is NotImplemented:
            result = self._record_or_compute(op, args, kwargs)
        return given if args and result is args[0] and op.__name__.partition(".")[0].endswith("_") else result


def _write_into_twin() -> RuntimeError:
    return refusals.refusal(
        "a loop or branch may have returned a tensor as it was given it, and one of the two is then written into",
        "Write into a clone(), or return one from the loop or branch.",
    )


def _explained(error: Exception, op: Any) -> BaseException:
    """The error for an operation that failed on fake tensors, without the frames inside torch."""
    match type(error).__name__:
        case "DataDependentOutputException":
            return refusals.value_was_read()
        case "DynamicOutputShapeException":
            return refusals.shape_depends_on_values()
        case "UnsupportedOperatorException":
            return refusals.CannotTrace(f"torch cannot tell the shape of the result of {op}")
    return error.with_traceback(None)
