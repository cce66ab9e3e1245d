"""Small networks, data and Trainers that the tests share."""

from collections import defaultdict
from functools import partial

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, Deferred


class Pyramid(nn.Module):
    """Heads at full, half and quarter size."""

    def __init__(self, norm=None, out=2):
        super().__init__()
        norm = norm or partial(nn.GroupNorm, 2)
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), norm(4), nn.Tanh())
        self.down = nn.ModuleList(nn.Sequential(nn.Conv2d(4, 4, 3, 2, 1), nn.Tanh()) for _ in range(2))
        self.heads = nn.ModuleList(nn.Conv2d(4, out, 1) for _ in range(3))

    def forward(self, x):
        features = [self.stem(x)]
        for down in self.down:
            features.append(down(features[-1]))
        return [head(feature) for head, feature in zip(self.heads, features, strict=True)]


def pixels(count=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 1, 8, 8, generator=generator), torch.randn(count, 2, 8, 8, generator=generator)


def loader(count=16, batch_size=4, **options):
    return DataLoader(TensorDataset(*pixels(count)), batch_size=batch_size, **options)


def regressor(model=None, *, module_class=DeepSupervisionModule, optimizer=None, module=None, loss=None, **options):
    """A seeded Pyramid under MSE and plain SGD."""
    torch.manual_seed(1)
    criterion = DeepSupervisionLoss(loss or nn.MSELoss(), **{"rescale": "area", "weights": "halving", **options})
    optimizer = optimizer or partial(torch.optim.SGD, lr=0.1)
    return module_class(criterion, model() if model else Pyramid(), optimizer=optimizer, **(module or {}))


class Recorder(pl.loggers.Logger):
    """Keeps each tag's values by step."""

    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.curves = defaultdict(dict)

    def log_metrics(self, metrics, step=None):
        for tag, value in metrics.items():
            self.curves[tag][step] = value

    def log_hyperparams(self, *args, **kwargs):
        pass


def trainer(package=pl, **options):
    quiet = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": Recorder(),
        "log_every_n_steps": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    if torch.distributed.is_initialized():
        quiet |= {"devices": torch.distributed.get_world_size(), "strategy": "ddp"}
    return package.Trainer(**quiet | options)


def weights_of(module):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in module.parameters())
    return torch.cat([parameter.detach().flatten() for parameter in whole])


def gradient_of(loss, parameters):
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    found = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True, materialize_grads=True)
    return torch.cat([gradient.to_dense().flatten() for gradient in found])


class LanguageModel(nn.Module):
    """One output layer, tied to the embedding, as a deferred head after each of three blocks."""

    def __init__(self, way="linear", words=11):
        super().__init__()
        torch.manual_seed(2)
        self.way, self.embedding, self.out = way, nn.Embedding(words, 6), nn.Linear(6, words)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3))
        self.out.weight = self.embedding.weight
        self.wrapped = nn.Sequential(self.out) if way == "module" else None

    def forward(self, ids):
        x, heads = self.embedding(ids), []
        for block in self.blocks:
            x = block(x)
            heads.append(self.head(x))
        return heads

    def head(self, x):
        if self.way == "functional":
            return Deferred(nn.functional.linear, x, self.out.weight, self.out.bias)
        if self.way == "closure":
            return Deferred(lambda x: self.out(x), x)
        return self.out(x) if self.way == "tensor" else Deferred(self.wrapped if self.way == "module" else self.out, x)


def tokens(count=4, length=5):
    """Inputs and labels, of which each sample has another number ignored."""
    ids, labels = torch.randint(11, (2, count, length), generator=torch.Generator().manual_seed(0))
    return ids, labels.masked_fill(torch.arange(length) < torch.arange(count)[:, None] % 4, -100)
