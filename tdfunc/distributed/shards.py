"""Planners that tell `torch.distributed.checkpoint` which rows of a longer tensor a rank's plain tensor is."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list


class RowRange(NamedTuple):
    """This rank has the rows from `start`, of `total` on all ranks."""

    start: int
    total: int

    def chunk(self, x: torch.Tensor) -> dcp.ChunkStorageMetadata:
        """Where `x` lies in the whole."""
        return dcp.ChunkStorageMetadata(torch.Size([self.start] + [0] * (x.ndim - 1)), x.shape)

    def whole(self, x: torch.Tensor) -> torch.Size:
        """The shape of the whole."""
        return torch.Size([self.total, *x.shape[1:]])


class RowSaver(dcp.DefaultSavePlanner):
    """Writes the tensors named in `rows` as shards. By default they would count as copies, and only one be kept."""

    def __init__(self, rows: Mapping[str, RowRange]) -> None:
        super().__init__()
        self.rows = rows

    def create_local_plan(self) -> dcp.SavePlan:
        plan, items = super().create_local_plan(), []
        for item in plan.items:
            if (key := item.index.fqn) in self.rows and item.tensor_data:
                x, rows = self.state_dict[key], self.rows[key]
                if rows.total and not len(x):  # it would stand in for the next rank's, which starts at the same row
                    continue
                data = dataclasses.replace(item.tensor_data, chunk=rows.chunk(x), size=rows.whole(x))
                item = dcp.WriteItem(MetadataIndex(key, data.chunk.offsets), WriteItemType.SHARD, tensor_data=data)
            items.append(item)
        return dataclasses.replace(plan, items=items)

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self.state_dict[index.fqn] if index.fqn in self.rows else super().lookup_object(index)


class RowLoader(dcp.DefaultLoadPlanner):
    """Reads only this rank's part of the tensors named in `rows`."""

    def __init__(self, rows: Mapping[str, RowRange]) -> None:
        super().__init__()
        self.rows = rows

    def create_local_plan(self) -> dcp.LoadPlan:
        state, saved = self.state_dict, self.metadata.state_dict_metadata  # type: ignore[union-attr]
        whole = {key: value for key, value in state.items() if key not in self.rows}
        items = dcp.default_planner.create_default_local_load_plan(whole, self.metadata).items  # type: ignore[arg-type]
        for key, rows in self.rows.items():
            if state[key].numel():
                items += create_read_items_for_chunk_list(key, saved[key], [rows.chunk(state[key])])  # type: ignore[arg-type]
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self.state_dict[index.fqn] if index.fqn in self.rows else super().lookup_tensor(index)
