"""A deeply supervised network on three custom autograd Functions."""

from typing import Any

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, check


class Maxout(torch.autograd.Function):
    """The maximum over each group of `pieces` channels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, pieces: int) -> Tensor:
        best, winner = x.unflatten(1, (-1, pieces)).max(2)
        ctx.save_for_backward(winner)  # one winner: with `x == best`, a tie would count twice
        ctx.pieces = pieces
        return best

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (winner,) = ctx.saved_tensors
        routes = F.one_hot(winner, ctx.pieces).movedim(-1, 2)
        return (grad.unsqueeze(2) * routes).flatten(1, 2), None  # one for each input of forward


class GaussianNoise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sigma: float) -> Tensor:
        return x + sigma * torch.randn_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Sample(torch.autograd.Function):
    """Draws a class from each row of probabilities. The gradient passes straight through."""

    @staticmethod
    def forward(ctx: Any, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        index = torch.multinomial(probabilities, 1).squeeze(1)
        ctx.mark_non_differentiable(index)
        return F.one_hot(index, probabilities.shape[1]).to(probabilities.dtype), index

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _grad_index: Tensor) -> Tensor:  # one for each output of forward
        return grad


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features, self.early = nn.Linear(2, 32), nn.Linear(16, 2)
        self.route, self.late = nn.Linear(16, 4), nn.Linear(20, 2)

    def forward(self, x: Tensor) -> dict[str, Any]:
        hidden = Maxout.apply(self.features(x), 2)
        hidden = GaussianNoise.apply(hidden, 0.1 if self.training else 0.0)
        probabilities = self.route(hidden).softmax(1)
        one_hot, index = Sample.apply(probabilities)
        return {
            "out": self.late(torch.cat([hidden, one_hot], 1)),
            "early": self.early(hidden),
            "diagnostics": {"index": index, "probabilities": probabilities},
        }


criterion = DeepSupervisionLoss(nn.CrossEntropyLoss(), exclude="diagnostics", weights={"early": 0.3})

if __name__ == "__main__":
    points = torch.randn(512, 2)
    labels = (points.norm(dim=1) > 1.2).long()
    module = DeepSupervisionModule(criterion, Net(), optimizer=lambda p: torch.optim.Adam(p, lr=0.02))
    print(check(module, criterion, points, labels, surrogate=[Sample]))
    trainer = pl.Trainer(max_epochs=10, log_every_n_steps=4)
    trainer.fit(module, torch.utils.data.DataLoader(list(zip(points, labels, strict=True)), batch_size=64))
