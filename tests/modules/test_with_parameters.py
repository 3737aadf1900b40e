"""A standalone module with other values, beside `load_state_dict` into a deep copy."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tdfunc
from tdfunc.modules.call import with_parameters
from tdfunc.nn import buffers, parameters


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.norm = nn.Embedding(5, 4), nn.GRU(4, 4), nn.BatchNorm1d(4)
        self.head, self.labels = nn.Linear(4, 5), ["noun"]
        self.head.weight = self.embed.weight
        self.norm.bias.requires_grad_(False)

    def forward(self, ids):
        return self.head(self.norm(self.rnn(self.embed(ids))[0]))


def test_the_copy_stands_alone():
    model, ids = Tagger().eval(), torch.arange(5)
    before, want = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    params, state = tdfunc.pack(parameters(model, trainable=True) + 1), buffers(model) + 2
    want.load_state_dict(params.flatten_keys().to_dict() | state.flatten_keys().to_dict(), strict=False)
    trained = with_parameters(model, params, state)
    assert trained.head.weight is trained.embed.weight and not trained.norm.bias.requires_grad
    torch.save(trained, file := io.BytesIO())
    for each in (trained, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_close(each(ids), want(ids))

    trained.train()(ids).sum().backward()
    torch.optim.SGD(trained.parameters(), 1.0).step()
    trained.labels.append("verb")
    assert_close(model.state_dict(), before)
    assert_close(params["embed", "weight"], want.embed.weight)
    assert model.labels == ["noun"] and not model.training and state["norm", "num_batches_tracked"] == 2


def test_what_does_not_fit_is_refused():
    model = nn.Linear(2, 2)
    population = parameters(model).expand(3)
    with pytest.raises(tdfunc.MismatchError, match="index one member"):
        with_parameters(model, population)
    with pytest.raises(KeyError, match="wieght"):
        with_parameters(model, {"wieght": model.weight})
    with pytest.raises(RuntimeError, match="nn.call"):
        tdfunc.vmap(lambda params: with_parameters(model, params).bias)(population)


def test_stacked_buffers_are_refused():
    norm = nn.BatchNorm1d(2)
    with pytest.raises(tdfunc.MismatchError, match="index one member"):
        with_parameters(norm, parameters(norm), tdfunc.stack([buffers(norm)] * 3))
