"""Validation, two ranks and per-sample backward all give the loss of the whole batch."""

import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

from deepsup import DeepSupervisionLoss, DeepSupervisionModule, SampleGradients
from deepsup.losses import BalancedBCE, DiceBCE, DiceCE, Distill, HeatmapMSE
from deepsup.supervision._traits import _STOCK
from tests.losses.formulas import by_formula
from tests.ranks import on_ranks
from tests.toys import gradient_of, trainer

SAMPLES, CLASSES, SIDE, VOID = 6, 3, 4, 255
MAPS = (SAMPLES, CLASSES, SIDE, SIDE)
SEEDS = range(6)

SOFT, SIGNS = partial(torch.rand, MAPS), lambda: torch.randn(MAPS).sign()
ELEMENTWISE = {  # with its functional twin, and its target
    nn.BCEWithLogitsLoss: (F.binary_cross_entropy_with_logits, SOFT),
    nn.MultiLabelSoftMarginLoss: (F.multilabel_soft_margin_loss, SOFT),
    nn.SoftMarginLoss: (F.soft_margin_loss, SIGNS),
    nn.MSELoss: (F.mse_loss, SOFT),
    nn.L1Loss: (F.l1_loss, SOFT),
    nn.SmoothL1Loss: (F.smooth_l1_loss, SOFT),
    nn.HuberLoss: (F.huber_loss, SOFT),
    nn.BCELoss: (F.binary_cross_entropy, SOFT),
    nn.KLDivLoss: (F.kl_div, SOFT),
    nn.PoissonNLLLoss: (F.poisson_nll_loss, SOFT),
    nn.HingeEmbeddingLoss: (F.hinge_embedding_loss, SIGNS),
}
ON_LABELS = {nn.CrossEntropyLoss: F.cross_entropy, nn.NLLLoss: F.nll_loss}
MARGINS = {nn.MultiMarginLoss: F.multi_margin_loss, nn.MultiLabelMarginLoss: F.multilabel_margin_loss}
KINDS = [*ELEMENTWISE, *ON_LABELS, *MARGINS, DiceCE, DiceBCE, BalancedBCE, HeatmapMSE, Distill]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


class Problem:
    """A network of two heads, a loss with options drawn at random, and samples that count very differently."""

    def __init__(self, kind, seed):
        torch.manual_seed(seed)
        self._pick, self.kind = random.Random(f"{kind.__name__}{seed}").choice, kind
        self.x, self.mask, self.is_sum = torch.randn(SAMPLES, 2, SIDE, SIDE), None, False
        self.enlarges = kind not in MARGINS and self._pick([False, True])
        self.network = Heads(2 if self.enlarges else 1, kind)
        weight = self._pick([None, torch.tensor([1.0, 20, 3]), torch.tensor([0.0, 2, 1])])
        self.loss = self._of_torch(weight) if kind.__module__.startswith("torch") else self._of_ours(weight)
        options = {"mask": None if self.mask is None else 1, "rescale": "output" if self.enlarges else "none"}
        self.criterion = DeepSupervisionLoss(self.loss, target=0, weights=[1, 0.3], main="0", **options)

    def targets(self, samples=slice(None)):
        return tuple(each[samples] for each in (self.target, self.mask) if each is not None)

    def by_hand(self):
        """The loss and its gradient, without the criterion. Ours go by their formulas."""
        heads = self.network(self.x)
        heads = [F.interpolate(head, SIDE, mode="bilinear") for head in heads] if self.enlarges else heads
        loss = self.loss if self.kind.__module__.startswith("torch") else partial(by_formula, self.loss)
        first, second = ((distilled if self.kind is Distill else loss)(head, *self.targets()) for head in heads)
        total = (first + 0.3 * second).float()
        return total.detach(), gradient_of(total, self.network.parameters())

    def _of_torch(self, weight):
        kind, reduction = self.kind, self._pick(["mean", "mean", "sum"])
        options = {"reduction": "batchmean" if (kind, reduction) == (nn.KLDivLoss, "mean") else reduction}
        self.is_sum = reduction == "sum"
        if kind in ELEMENTWISE:
            function, self.target = ELEMENTWISE[kind][0], ELEMENTWISE[kind][1]()
            if kind in (nn.BCEWithLogitsLoss, nn.BCELoss) and weight is not None:
                options["weight" if kind is nn.BCELoss else "pos_weight"] = weight[:, None, None]
        elif kind in ON_LABELS:
            function, self.target = ON_LABELS[kind], self._with_void(self._labels())
            options |= {"weight": weight, "ignore_index": VOID}
            if kind is nn.CrossEntropyLoss:
                options["label_smoothing"] = self._pick([0.0, 0.1])
                if self._pick([False, False, True]):
                    self.target, options["ignore_index"] = SOFT().softmax(1), -100
        elif kind is nn.MultiMarginLoss:
            function, self.target, options["weight"] = MARGINS[kind], self._labels()[:, -1, -1], weight
        else:
            function, self.target = MARGINS[kind], torch.tensor([[0, -1, 0], [2, 1, -1]] * (SAMPLES // 2))
        return self._pick([kind(**options), partial(function, **options)])

    def _of_ours(self, weight):
        kind, shares = self.kind, torch.linspace(0, 1, SAMPLES).view(-1, 1, 1, 1)
        mask = torch.rand(SAMPLES, 1, SIDE, SIDE) < shares
        self.mask = self._pick([None, mask, mask * torch.rand(mask.shape)])
        if kind in (HeatmapMSE, Distill):
            self.target = SOFT()
            return kind()
        self.target = self._with_void(self._labels() if kind is DiceCE else SOFT().round())
        options = {} if kind is BalancedBCE else {"class_weight": weight, "include_background": self._pick([0, 1])}
        return kind(ignore_index=VOID, **options)

    def _labels(self):
        labels = torch.randint(CLASSES, (SAMPLES, SIDE, SIDE))
        labels[1] = 0
        return labels

    def _with_void(self, target):
        target[0], target[2, ..., 1:] = VOID, VOID
        return target


class Heads(nn.ModuleList):
    def __init__(self, stride, kind):
        super().__init__(nn.Conv2d(2, CLASSES, 1, each) for each in (1, stride))
        self.kind = kind

    def forward(self, x):
        heads = [layer(x).mean((2, 3)) if self.kind in MARGINS else layer(x) for layer in self]
        return [head.sigmoid() for head in heads] if self.kind is nn.BCELoss else heads


def distilled(head, teacher, mask=None):
    costs = 9 * F.kl_div((head / 3).log_softmax(1), (teacher / 3).softmax(1), reduction="none").sum(1, keepdim=True)
    return costs.mean() if mask is None else (costs * mask).sum() / mask.sum()


def close(found, expected):
    assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_every_loss_of_torchs_that_deepsup_knows_is_tried():
    twins = [*(function for function, _ in ELEMENTWISE.values()), *ON_LABELS.values(), *MARGINS.values()]
    assert {id(each) for each in (*twins, *(kind.forward for kind in KINDS))} >= _STOCK.keys()


@every_kind
def test_the_validation_loss_is_the_same_for_any_batching(kind):
    for problem in (Problem(kind, seed) for seed in SEEDS):
        module, samples = DeepSupervisionModule(problem.criterion, problem.network), (problem.x, *problem.targets())
        module.split_batch = lambda batch: (batch[0], batch[1:])
        for batch_size in [SAMPLES] if problem.is_sum else [1, 4]:
            loader = DataLoader(list(zip(*samples, strict=True)), batch_size)
            (scores,) = trainer(logger=False).validate(module, loader, verbose=False)
            close(scores["val/loss"], problem.by_hand()[0].item())


def step(problem, network, samples, per_sample):
    """The total, and the gradient."""
    network.zero_grad()
    with SampleGradients(network, problem.criterion, norms=True) if per_sample else nullcontext():
        total = problem.criterion(network(problem.x[samples]), problem.targets(samples))
        total.backward()
    return total.detach(), torch.cat([parameter.grad.flatten() for parameter in network.parameters()])


@every_kind
@pytest.mark.parametrize("per_sample", [False, True])
def test_a_step_has_the_batchs_gradient(kind, per_sample):
    for problem in (Problem(kind, seed) for seed in SEEDS):
        close(step(problem, problem.network, slice(None), per_sample), problem.by_hand())


def on_unequal_shares():
    results = {}
    for kind, seed in ((kind, seed) for kind in KINDS for seed in SEEDS):
        problem, cut = Problem(kind, seed), 1 + seed % 2  # the first rank has little or nothing that counts
        network, own = DistributedDataParallel(problem.network), [slice(cut), slice(cut, None)][dist.get_rank()]
        results[kind, seed] = [step(problem, network, own, per_sample) for per_sample in (False, True)]
    return results


def test_two_ranks_equal_one_process():
    first, second = on_ranks(2, on_unequal_shares)
    for case in first:
        for (total, gradient), (other_total, _) in zip(first[case], second[case], strict=True):
            close({case: ((total + other_total) / 2, gradient)}, {case: Problem(*case).by_hand()})


@every_kind
def test_each_samples_norm_is_that_of_its_share(kind):
    """Its share is what its own row of the heads gets from the batch's loss, times the batch size."""
    problem = Problem(kind, 0)
    heads, parameters = problem.network(problem.x), list(problem.network.parameters())
    rows = torch.autograd.grad(problem.criterion(heads, problem.targets()), heads)
    shares = sum((head * row).flatten(1).sum(1) for head, row in zip(heads, rows, strict=True)) * SAMPLES
    with SampleGradients(problem.network, problem.criterion, norms=True) as samples:
        samples.backward(problem.criterion(problem.network(problem.x), problem.targets()))
    close(samples.grad_norms, torch.stack([gradient_of(share, parameters).norm() for share in shares]))
    close(samples.losses.mean(), problem.by_hand()[0])
