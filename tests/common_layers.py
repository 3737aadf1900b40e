"""torch's common layers, each for an input of shape [3, 4, 4], after a Linear layer."""

import warnings

import torch
from nn_zoo import Net
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations


def _with(run, make):
    return lambda: Net(lambda self, x: run(self.layer, x), layer=make())


def _image(make, dims=2):
    shape = (3, 4, 2, 2) if dims == 2 else (3, 2, 2, 2, 2)
    return _with(lambda layer, x: layer(x.reshape(shape)).flatten(2), make)


def _first(make):
    return _with(lambda layer, x: layer(x)[0], make)


def _calling(run):
    return lambda: Net(lambda self, x: run(x, self.w), w=nn.Parameter(torch.rand(4, 4) + 0.5))


def _old_weight_norm(layer, **options):
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(layer, **options)


def _ids():
    return torch.arange(12).view(3, 4) % 5


ACTIVATIONS = (
    "CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU ReLU ReLU6 SELU SiLU "
    "Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink"
).split()

COMMON = {
    **{name: getattr(nn, name) for name in ACTIVATIONS},
    "softmax": lambda: nn.Softmax(-1),
    "log softmax": lambda: nn.LogSoftmax(-1),
    "linear": lambda: nn.Linear(4, 4),
    "one output": lambda: nn.Linear(4, 1),
    "bilinear": _with(lambda layer, x: layer(x, x.cos()), lambda: nn.Bilinear(4, 4, 3)),
    "conv1d": lambda: nn.Conv1d(4, 2, 3, padding=1, padding_mode="reflect"),
    "conv2d": _image(lambda: nn.Conv2d(4, 4, 2, padding=1, groups=2)),
    "conv3d": _image(lambda: nn.Conv3d(2, 2, 2, padding=1), 3),
    "transposed conv1d": lambda: nn.ConvTranspose1d(4, 2, 2, stride=2),
    "transposed conv2d": _image(lambda: nn.ConvTranspose2d(4, 2, 2)),
    "max pool1d": lambda: nn.MaxPool1d(2),
    "max pool2d": _image(lambda: nn.MaxPool2d(2)),
    "average pool": _image(lambda: nn.AvgPool2d(2)),
    "adaptive average pool": lambda: nn.AdaptiveAvgPool1d(3),
    "adaptive max pool": lambda: nn.AdaptiveMaxPool1d(3),
    "upsample": _image(lambda: nn.Upsample(scale_factor=2, mode="bilinear")),
    "pixel shuffle": _image(lambda: nn.PixelShuffle(2)),
    "unfold": _image(lambda: nn.Unfold(2, padding=1)),
    "layer norm": lambda: nn.LayerNorm(4),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "rms norm": lambda: nn.RMSNorm(4),
    "batch norm": _image(lambda: nn.BatchNorm2d(4)),
    "batch norm, eval": lambda: nn.BatchNorm1d(4).eval(),
    "instance norm": lambda: nn.InstanceNorm1d(4, affine=True),
    "instance norm, tracking": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "local response norm": lambda: nn.LocalResponseNorm(2),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "weight norm, last dim": lambda: parametrizations.weight_norm(nn.Conv1d(4, 2, 2), dim=2),
    "weight norm, middle dim": lambda: parametrizations.weight_norm(nn.Conv1d(4, 2, 2), dim=1),
    "weight norm, whole": lambda: parametrizations.weight_norm(nn.Linear(4, 4), dim=None),
    "old weight norm": lambda: _old_weight_norm(nn.Linear(4, 4)),
    "old weight norm, conv": lambda: _old_weight_norm(nn.Conv1d(4, 2, 2)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)).eval(),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    "rnn": _first(lambda: nn.RNN(4, 3)),
    "gru": _first(lambda: nn.GRU(4, 3)),
    "lstm": _first(lambda: nn.LSTM(4, 3, bidirectional=True)),
    "gru cell": _with(lambda layer, x: layer(x[0]), lambda: nn.GRUCell(4, 3)),
    "lstm cell": _with(lambda layer, x: layer(x[0])[0], lambda: nn.LSTMCell(4, 3)),
    "attention": _with(lambda layer, x: layer(x, x, x)[0], lambda: nn.MultiheadAttention(4, 2)),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 6, 0.0, "gelu"),
    "decoder": _with(lambda layer, x: layer(x, x.cos()), lambda: nn.TransformerDecoderLayer(4, 2, 6, 0.0)),
    "embedding": _with(lambda layer, x: layer(_ids()) * x, lambda: nn.Embedding(5, 4)),
    "embedding bag": _with(lambda layer, x: layer(_ids()) * x[:, 0], lambda: nn.EmbeddingBag(5, 4)),
    "cosine similarity": _with(lambda layer, x: layer(x, x.cos()), nn.CosineSimilarity),
    "cross entropy": _with(lambda layer, x: layer(x, _ids() % 4), lambda: nn.CrossEntropyLoss(reduction="none")),
    "F.linear": _calling(lambda x, w: functional.linear(x, w, w[0])),
    "addmm": _calling(lambda x, w: torch.addmm(w[0], x[0], w)),
    "baddbmm": _calling(lambda x, w: torch.baddbmm(w, x, x)),
    "einsum": _calling(lambda x, w: torch.einsum("bij,jk->bik", x, w)),
    "F.normalize": _calling(lambda x, w: functional.normalize(x * w)),
    "F.layer_norm": _calling(lambda x, w: functional.layer_norm(x, [4], w[0], w[1])),
    "F.group_norm": _calling(lambda x, w: functional.group_norm(x, 2, w[0], w[1])),
    "F.attention": _calling(lambda x, w: functional.scaled_dot_product_attention(*[(x @ w)[None]] * 3, is_causal=True)),
}


def wrapped(name):
    """The layer after a Linear, so that its input has a gradient and, under autocast, the low dtype."""
    return nn.Sequential(nn.Linear(4, 4), COMMON[name]())
