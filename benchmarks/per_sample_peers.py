"""Per-sample norms and clipping by Opacus and ``torch.func``, in bare loops that spare them a Trainer.

Each function takes a network of its own and returns a step, which returns the norms where it has them.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch import Tensor, nn

from .fitting import SGD

Step = Callable[[], Tensor | None]


def sample_losses(outputs: list[Tensor] | Tensor, labels: Tensor) -> Tensor:
    heads = [outputs] if isinstance(outputs, Tensor) else outputs
    losses = torch.stack([F.cross_entropy(head, labels, reduction="none") for head in heads]).sum(0)
    return losses.mean(1) if losses.ndim > 1 else losses


def opacus(model: nn.Module, images: Tensor, labels: Tensor, max_norm: float | None) -> Step:
    wrapped, optimizer = GradSampleModule(model), SGD(model.parameters())
    if max_norm is not None:
        optimizer = DPOptimizer(optimizer, noise_multiplier=0, max_grad_norm=max_norm, expected_batch_size=len(images))

    def step() -> Tensor | None:
        (wrapped if max_norm is None else optimizer).zero_grad(set_to_none=True)
        torch.autograd.backward(sample_losses(wrapped(images), labels).mean())
        optimizer.step()
        return _norms([p.grad_sample for p in wrapped.parameters()]) if max_norm is None else None

    return step


def opacus_fast(model: nn.Module, images: Tensor, labels: Tensor, max_norm: float | None) -> Step:
    """Fast gradient clipping, with ghost norms where it has them. Norms alone take only its first pass."""
    wrapped = GradSampleModuleFastGradientClipping(model, max_grad_norm=max_norm or 1.0, use_ghost_clipping=True)
    optimizer = SGD(model.parameters())
    if max_norm is not None:
        optimizer = DPOptimizerFastGradientClipping(
            optimizer, noise_multiplier=0, max_grad_norm=max_norm, expected_batch_size=len(images)
        )

    def step() -> Tensor | None:
        optimizer.zero_grad(set_to_none=True)
        losses = sample_losses(wrapped(images), labels)
        (losses.mean() if max_norm is None else DPTensorFastGradientClipping(wrapped, optimizer, losses)).backward()
        optimizer.step()
        norms: Tensor | None = wrapped.get_norm_sample() if max_norm is None else None
        return norms

    return step


def functional(model: nn.Module, images: Tensor, labels: Tensor, max_norm: float | None) -> Step:
    optimizer, weights = SGD(model.parameters()), {name: p.detach() for name, p in model.named_parameters()}

    def loss(weights: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        return sample_losses(torch.func.functional_call(model, weights, image[None]), label[None])[0]

    def step() -> Tensor | None:
        gradients = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, images, labels)
        norms = _norms(list(gradients.values()))
        factors = torch.ones_like(norms) if max_norm is None else (max_norm / norms).clamp(max=1)
        for name, parameter in model.named_parameters():
            parameter.grad = torch.tensordot(factors / len(images), gradients[name], 1)
        optimizer.step()
        return norms if max_norm is None else None

    return step


def _norms(gradients: list[Tensor]) -> Tensor:
    norms: Tensor = torch.stack([each.flatten(1).norm(dim=1) for each in gradients]).norm(dim=0)
    return norms


PEERS = {"Opacus": opacus, "Opacus, fast mode": opacus_fast, "`torch.func`": functional}
