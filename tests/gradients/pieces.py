"""Pieces of networks, each from ``(B, T, E)`` to the same shape, by how their norms are taken."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

E, WORDS, LONGEST = 12, 40, 8


class Piece(nn.Module):
    """``function(self, x)``, with layers, and parameters of the given shapes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(torch.randn(part) / 2))

    def forward(self, x):
        return self.function(self, x)


def linear(function):
    return lambda: Piece(function, layer=nn.Linear(E, E))


def bare(function, **shapes):
    return lambda: Piece(function, **shapes or {"w": (E,)})


def on_channels(make):
    return lambda: Piece(lambda m, x: m.layer(x.mT).mT, layer=make())


def attention(function, **options):
    return lambda: Piece(function, layer=nn.MultiheadAttention(E, 2, **options))


def time_first(function, x):
    return function(x.transpose(0, 1).contiguous()).transpose(0, 1)


def steps(x):
    return torch.arange(x.shape[1])


def recurrent(m, x):
    states = [torch.zeros_like(x[:, 0])]
    for step in x.unbind(1):
        states.append(m.layer(step, states[-1]))
    return torch.stack(states[1:], 1)


def with_relative_positions(m, x):
    bias = m.w[steps(x)[:, None] - steps(x)]
    return F.dropout((x @ x.mT / E + bias).softmax(-1), 0.2) @ x


def assigning(m, x):
    x = x.clone()
    x[:, :1] = m.layer(x[:, -1:].clone())
    return x


def hooked_view(m, x):
    (w := m.w.t()).register_hook(lambda gradient: 3 * gradient)
    return x @ w


def hooked_output(m, x):
    (y := Scale.apply(x, m.w)).register_hook(lambda gradient: 3 * gradient)
    return y


class ScaleAndCount(torch.autograd.Function):
    """With outputs that have no gradient."""

    @staticmethod
    def forward(ctx, x, w):
        return None, (x > 0).sum(), Scale.forward(ctx, x, w), x.clone()

    @staticmethod
    def backward(ctx, *gradients):
        return Scale.backward(ctx, gradients[2])


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient * w, (gradient * x).sum((0, 1))


FAST = {
    "linear": linear(lambda m, x: m.layer(x)),
    "in place": linear(lambda m, x: m.layer(x.contiguous()).add_(x).relu_()),
    "called twice": linear(lambda m, x: m.layer(m.layer(x).tanh())),
    "tied to its transpose": linear(lambda m, x: m.layer(x).tanh() @ m.layer.weight),
    "on one token, twice": linear(lambda m, x: x + (m.layer(x[:, 0]).tanh() @ m.layer.weight)[:, None]),
    "time first": linear(lambda m, x: time_first(m.layer, x)),
    "two views in one batch": linear(lambda m, x: torch.mul(*m.layer(torch.cat([x, x.sin()])).chunk(2))),
    "slices of a weight": linear(lambda m, x: (x @ m.layer.weight[:8].T) @ m.layer.weight[4:]),
    "weight on the left": bare(lambda m, x: (m.w @ x.flatten(0, 1).T).T.reshape(x.shape), w=(E, E)),
    "across tokens": bare(lambda m, x: m.w[: x.shape[1], : x.shape[1]] @ x, w=(LONGEST, LONGEST)),
    "addmm": bare(lambda m, x: m.b.addmm(x.flatten(0, 1), m.w, beta=2, alpha=3).view(x.shape), w=(E, E), b=(E,)),
    "einsum": bare(lambda m, x: torch.einsum("btgi,gio->btgo", x.unflatten(2, (2, 6)), m.w).flatten(2), w=(2, 6, 6)),
    "self-attention": attention(lambda m, x: m.layer(x, x, x)[0], batch_first=True, add_bias_kv=True),
    "cross-attention": attention(lambda m, x: time_first(lambda z: m.layer(z.sin(), z, z, need_weights=False)[0], x)),
    "encoder layer": lambda: nn.TransformerEncoderLayer(E, 2, 8, batch_first=True),
    "recurrent cell": lambda: Piece(recurrent, layer=nn.GRUCell(E, E)),
    "convolution": on_channels(lambda: nn.Conv1d(E, E, 3, padding=1, groups=2)),
    "convolution, tied": bare(lambda m, x: F.conv_transpose1d(F.conv1d(x.mT, m.w).tanh(), m.w).mT, w=(64, E, 1)),
    "convolution by frame": bare(lambda m, x: F.conv1d(x.reshape(-1, 2, 6), m.w, padding=1).view(x.shape), w=(2, 2, 3)),
    "layer norm": lambda: nn.LayerNorm(E),
    "RMS norm": lambda: nn.RMSNorm(E),
    "group norm": on_channels(lambda: nn.GroupNorm(2, E)),
    "instance norm": lambda: Piece(
        lambda m, x: m.layer(x.reshape(-1, 2, 6)).view(x.shape), layer=nn.InstanceNorm1d(2, affine=True)
    ),
    "eval-mode batch norm": on_channels(lambda: nn.BatchNorm1d(E).eval()),
    "PReLU": on_channels(lambda: nn.PReLU(E)),
    "arithmetic": bare(lambda m, x: (m.w - x).sub(m.w, alpha=2) * m.w / (2 + m.w.sigmoid()) + m.w / (1 + x * x)),
    "addcmul": bare(lambda m, x: torch.addcmul(m.b, 1 + m.w, x, value=2), w=(1, 1, E), b=(E,)),
    "normalised weight": bare(lambda m, x: x @ F.normalize((m.w - m.w.mean(0)) / m.w.var(1).sqrt()), w=(E, E)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(E, E)),
    "temperature": bare(lambda m, x: x * m.w.exp(), w=()),
    "positions": bare(lambda m, x: x + m.w[:, : x.shape[1]], w=(1, LONGEST, E)),
    "resized positions": bare(
        lambda m, x: x + F.interpolate(m.w, x.shape[1:], mode="bicubic")[0], w=(1, 1, LONGEST, LONGEST)
    ),
    "embedded positions": lambda: Piece(lambda m, x: x + m.layer(steps(x)[None]), layer=nn.Embedding(LONGEST, E, 0)),
    "looked up by sample": bare(lambda m, x: x + m.w[x.argmin(2) - 4], w=(E, E)),
    "mask token": bare(lambda m, x: torch.where(x[..., :1] > 0, m.w, x) + torch.where(x < 0, x, m.w)),
    "relative positions": bare(with_relative_positions, w=(2 * LONGEST,)),
    "checkpointed": bare(
        lambda m, x: checkpoint(lambda z: with_relative_positions(m, z * m.s), x, use_reentrant=False),
        w=(2 * LONGEST,),
        s=(E,),
    ),
    "class token": bare(lambda m, x: torch.cat([m.w.expand(len(x), -1, -1), x], 1).cumsum(1)[:, 1:], w=(1, 1, E)),
    "first token": linear(lambda m, x: m.layer(x)[:, :1].expand_as(x)),
    "largest token": lambda: Piece(lambda m, x: m.layer(x).max(1, keepdim=True)[0].expand_as(x), layer=nn.Linear(E, 1)),
    "chosen token": linear(lambda m, x: m.layer(x)[torch.arange(len(x)), x[..., 0].argmax(1), None].expand_as(x)),
    "rolled tokens": linear(lambda m, x: m.layer(x).roll(1, 1)),
    "assigned token": linear(assigning),
}

# Their own parameters take a backward pass for each sample, and no others do.
SLOW = {
    "custom function": bare(lambda m, x: Scale.apply(x, m.w)),
    "custom function, several outputs": bare(lambda m, x: ScaleAndCount.apply(x.detach(), m.w)[2] + x),
    "custom function, twice": bare(lambda m, x: Scale.apply(Scale.apply(x, m.w).tanh(), m.w)),
    "with and without a rule": bare(lambda m, x: torch.atan2(x * m.w, 2 + m.w.sigmoid())),
    "a hook on the output": bare(hooked_output),
    "a hook on a view": bare(hooked_view, w=(E, E)),
    "a row for each sample": bare(lambda m, x: x * m.w[: len(x), None], w=(LONGEST, E)),
    "a weight from a layer": linear(lambda m, x: x @ m.layer(torch.eye(E, dtype=m.layer.bias.dtype))),
}

# So do all parameters before these.
MIXING = {
    "batch norm": on_channels(lambda: nn.Sequential(nn.Conv1d(E, E, 3, padding=1), nn.BatchNorm1d(E))),
    "batch mean": linear(lambda m, x: (y := m.layer(x)) - y.mean(0) / 2),
    "batch maximum": linear(lambda m, x: (y := m.layer(x)) + y.max(0)[0]),
    "attention across the batch": attention(lambda m, x: m.layer(x, x, x)[0]),
    "mixup": linear(lambda m, x: (y := m.layer(x)) + y[torch.arange(len(x)).roll(1)]),
    "rolled batch": linear(lambda m, x: (y := m.layer(x)) * y.roll(1, 0)),
    "closed gate": linear(lambda m, x: torch.where(x > 9, (y := m.layer(x)).flip(0), y)),
}


class Network(nn.Module):
    """An embedding, the pieces, and perhaps an output layer that is tied to the embedding."""

    def __init__(self, names, is_tied):
        super().__init__()
        self.words, self.is_tied = nn.Embedding(WORDS, E, padding_idx=1), is_tied
        self.pieces = nn.ModuleList((FAST | SLOW | MIXING)[name]() for name in names)

    def forward(self, ids):
        x = self.words(ids)
        for piece in self.pieces:
            x = piece(x).tanh()
        return F.linear(x, self.words.weight) if self.is_tied else x
