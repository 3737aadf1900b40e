"""A stand-in for `torch.cuda` that captures CPU operations, and enforces the documented rules of CUDA graphs.

During a capture nothing is computed, and the host may read no value. A replay runs the recorded operations on the very
memory that they had. The default stream cannot be captured, and there is one capture at a time.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tdfunc.backends.device import capture


class Stream:
    def __init__(self, device=None):
        self.awaited = []

    def wait_stream(self, other):
        self.awaited.append(other)

    wait_event = wait_stream

    def synchronize(self):
        pass

    record = synchronize


class Graph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.calls, self.has_failed = cuda, [], False

    def capture_begin(self, pool, capture_error_mode):
        assert self.cuda.current is not self.cuda.default and self.cuda.capturing is None
        self.cuda.capturing = self.__enter__()

    def capture_end(self):
        self.cuda.capturing = self.__exit__(None, None, None)
        if self.has_failed:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.cuda.captures += 1

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in op.tags or op in self.cuda.waiting_operations:
            self.has_failed = True
            raise RuntimeError("operation not permitted when stream is capturing")
        if op.is_view or op is torch.ops.aten._unsafe_view.default:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            self.calls.append((op, args, kwargs, None))
            return args[0]
        forms = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        forms = op(*forms[0], **forms[1] | ({"device": "meta"} if "device" in kwargs else {}))
        results = tree_map_only(torch.Tensor, lambda x: torch.empty_like(x, device="cpu").fill_(7), forms)
        self.calls.append((op, args, kwargs, results))
        return results

    def replay(self):
        self.cuda.replays += 1
        for op, args, kwargs, results in self.calls:
            if op not in self.cuda.lost_operations:
                found = op(*args, **kwargs)
                for target, x in zip(tree_leaves(results), tree_leaves(found), strict=False):
                    if target is not None:
                        target.copy_(x)


class Cuda:
    Stream = Event = Stream

    def __init__(self, monkeypatch):
        self.current = self.default = Stream()
        self.capturing, self.captures, self.replays = None, 0, 0
        #: Operations that end a capture with an error, and ones that it silently leaves out.
        self.waiting_operations, self.lost_operations = set(), set()
        monkeypatch.setattr(capture, "cuda_for", lambda device: self)

    def CUDAGraph(self):
        return Graph(self)

    def current_stream(self, device):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        outer, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = outer

    def device(self, device):
        return contextlib.nullcontext()

    def graph_pool_handle(self):
        return object()

    def is_current_stream_capturing(self):
        return self.capturing is not None

    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)
