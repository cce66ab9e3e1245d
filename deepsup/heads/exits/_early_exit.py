"""A classifier that predicts easy inputs from a side head."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...supervision._errors import SupervisionError, describe, listing
from ...supervision._inputs import forward_of
from ...supervision._nested import map_tensors, tensors_in
from ...supervision._tree import gather
from .._all_heads import all_heads
from .._flops import counting
from ..side_heads._survey import Call, example_call, trial
from ._costs import CostTracker
from ._cutting import Cut, cut
from ._thresholds import Predictions, choose, confidence

_SLOT = torch.empty(0)  # stands where a call has a tensor


class EarlyExit(nn.Module):
    """Lets each sample leave at the first head that is sure of it. Later layers run on the other samples only.

    It runs the network's exported graph, as in eval mode and without gradients, on the network's own weights.

    Args:
        model: A network with side heads of its own, or a :class:`WithSideHeads`.
        heads: Names of class logits ``(B, C)``, as :func:`gather` gives them, cheapest first. The last is the main one.
        example_input: As for :class:`WithSideHeads`. Later inputs have its size, in any number of samples.
        thresholds: For each head but the last, the top probability at which a sample leaves. By default none does.

    Attributes:
        flops: Of one sample, up to and with each head.

    >>> from deepsup import WithSideHeads
    >>> net = WithSideHeads(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), ["1"], 3, [1, 4])
    >>> exits = EarlyExit(net, ["1", "main"], [1, 4], thresholds=[0.0])
    >>> exits(torch.zeros(2, 4))[1], exits.flops
    (tensor([0, 0]), [112, 160])
    """

    thresholds: Tensor

    def __init__(
        self,
        model: nn.Module,
        heads: Sequence[str],
        example_input: Any,
        thresholds: Sequence[float | None] | Tensor | None = None,
    ) -> None:
        super().__init__()
        self.model, self._names = model, [heads] if isinstance(heads, str) else [str(head) for head in heads]
        if len(set(self._names)) < max(len(self._names), 2):
            raise SupervisionError(f"heads must name two or more different heads, but is {listing(self._names)}.")
        levels = [None] * (len(self._names) - 1) if thresholds is None else thresholds
        given = torch.tensor([math.inf if level is None else float(level) for level in levels], dtype=torch.float32)
        if given.shape != (len(self._names) - 1,) or not ((given >= 0) & ((given <= 1) | given.isinf())).all():
            raise SupervisionError(
                f"thresholds needs a probability, or inf, for each of {listing(self._names[:-1])}, but is {thresholds}."
            )
        self.register_buffer("thresholds", given.to(self._like().device, copy=True))
        call = example_call(model, example_input)
        self._example: Call = map_tensors(lambda tensor: tensor[:1].detach().clone(), call)
        self._form = _form_of(self._example)
        self._cuts: dict[Any, Cut] = {}
        self.flops = self._count_flops()
        self._cut()

    @torch.no_grad()
    def forward(self, *inputs: Any, **named_inputs: Any) -> tuple[Tensor, Tensor]:
        """Each sample's logits, and the index into ``heads`` at which it left."""
        levels = self.thresholds.tolist()
        return self._run(
            (inputs, named_inputs), lambda index, logits: [top >= levels[index] for top in confidence(logits).tolist()]
        )

    @torch.no_grad()
    def calibrate(self, loader: Iterable[Any], max_drop: float = 0.005) -> "EarlyExit":
        """Set the thresholds that save the most FLOPs, and lose at most ``max_drop`` of the last head's accuracy.

        Args:
            loader: Samples that the network was not trained on, in batches ``(inputs, labels)``, or in dicts with
                ``"label"`` or ``"labels"`` beside ``"image"`` or the example's keys.
        """
        predictions = []
        for batch in loader:
            call, labels = self._split(batch)
            on_device = map_tensors(lambda tensor: tensor.to(self.thresholds.device), call)
            predictions.append(Predictions.of(self._all_logits(on_device), labels))
        chosen = choose(Predictions.joined(predictions), self.flops, max_drop)
        self.thresholds = chosen.to(self.thresholds.device)
        return self

    def _apply(self, fn: Any, recurse: bool = True) -> "EarlyExit":
        """Thresholds follow the device alone: in bfloat16, 0.9985 is 1."""
        exact = self.thresholds
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.thresholds = exact.to(self.thresholds.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cuts": {}}  # they fetch the weights of this very network

    def _run(
        self, call: Call, leaves: Callable[[int, Tensor], list[bool]], cut: Cut | None = None
    ) -> tuple[Tensor, Tensor]:
        cut, tensors = cut or self._cut(), _in_order(call)
        if _form_of(call) != self._form or len({tensor.shape[0] for tensor in tensors}) > 1:
            raise SupervisionError(
                f"EarlyExit was made for the arguments {_shown(self._example)}, in any number of samples, but got "
                f"{_shown(call)}. Pass them in the example's way and size, or make another EarlyExit."
            )
        if not 0 < (count := tensors[0].shape[0]) <= cut.most:
            limit = f"at most {cut.most:g} samples" if count else "at least one sample"
            raise SupervisionError(f"EarlyExit needs {limit} in a batch, but got {count}.")
        values, predictions = dict(zip(cut.inputs, tensors, strict=True)), []
        rows = torch.arange(count, device=tensors[0].device)
        for index, stage in enumerate(cut.stages):
            logits, values = stage.run(values, count)
            gone = [True] if stage is cut.stages[-1] else leaves(index, logits)
            if any(gone):
                predictions.append((index, rows, logits))
                if all(gone):
                    break
                staying = rows.new_tensor([row for row, left in enumerate(gone) if not left])
                count, rows, values = len(staying), rows[staying], stage.keep(values, staying)
        (index, rows, logits), *later = predictions
        exits = torch.full_like(rows, index)
        for index, rows, overruling in later:
            logits = logits.index_copy(0, rows, overruling.to(logits.dtype))
            exits.index_fill_(0, rows, index)
        return logits, exits

    def _all_logits(self, call: Call, cut: Cut | None = None) -> list[Tensor]:
        seen: list[Tensor] = []

        def nobody(_: int, logits: Tensor) -> list[bool]:
            seen.append(logits)
            return [False] * len(logits)

        last, _ = self._run(call, nobody, cut)
        return [*seen, last]

    def _like(self) -> Tensor:
        return next(self.model.parameters(), torch.empty(0))

    def _cut(self) -> Cut:
        """A graph holds its device and dtype, so a network that has moved is cut anew."""
        like = self._like()
        if (key := (like.device, like.dtype)) not in self._cuts:
            samples = _varied(self._example, len(self._names) + 1, like)
            with trial(self.model), torch.autocast(like.device.type, enabled=False):
                with _giving_heads(self.model, self._names, samples):
                    network = _Heads(self.model, self._names, samples)
                    expected = network(_in_order(samples))
                    made = cut(network, _in_order(samples), self._names)
                self._verify(made, samples, expected)
            self._cuts = {key: made}
        return self._cuts[key]

    def _verify(self, made: Cut, samples: Call, expected: list[Tensor]) -> None:
        """Compare the stages with the network, as two samples leave at the first head and one at each other."""
        like = expected[0]
        logits, exits = self._run(samples, lambda i, x: [row < 1 + (i == 0) for row in range(len(x))], made)
        wanted = torch.stack([head.to(logits.dtype) for head in expected])[exits, torch.arange(len(exits))]
        tolerance = 1e-4 if like.is_cpu and like.dtype.itemsize >= 4 else 3e-2  # a GPU may round to TF32
        if not (logits - wanted).abs().max() <= tolerance * wanted.abs().max():
            raise SupervisionError(
                "EarlyExit's predictions on a shrinking batch differ from the network's on the whole one. Its samples "
                "depend on each other, as under BatchNorm without running statistics, or it is random, as with "
                "F.dropout(x, training=self.training). Take that out of forward."
            )

    def _count_flops(self) -> list[int]:
        one = _varied(self._example, 1, self._like())
        with (
            trial(self.model),
            _giving_heads(self.model, self._names, one),
            counting() as counter,
            CostTracker(self.model, counter) as tracker,
        ):
            heads = [(head, None) for head in _Heads(self.model, self._names, one)(_in_order(one))]
        alone = [tracker.cost_of([head]).flops for head in heads]
        if alone != sorted(alone):
            raise SupervisionError(f"The heads {listing(self._names)} cost {alone} FLOPs. List them cheapest first.")
        return [tracker.cost_of(heads[: index + 1]).flops for index in range(len(heads))]

    def _split(self, batch: Any) -> tuple[Call, Any]:
        arguments, named = self._example
        inputs: Any
        if isinstance(batch, Mapping) and (key := next((key for key in ("label", "labels") if key in batch), None)):
            inputs, labels = batch if named else batch.get("image"), batch[key]
        elif isinstance(batch, list | tuple) and len(batch) == 2:
            inputs, labels = batch
        else:
            raise SupervisionError(f"calibrate needs batches (inputs, labels), but got {describe(batch)}.")
        if named and isinstance(inputs, Mapping):
            taken = inspect.signature(forward_of(self.model)).parameters.keys() - {"label", "labels"} | set(named)
            return ((), {key: value for key, value in inputs.items() if key in taken}), labels
        return (tuple(inputs) if len(arguments) > 1 else (inputs,), {}), labels


class _Heads(nn.Module):
    """The network as a function from a list of tensors to the named heads."""

    def __init__(self, model: nn.Module, names: list[str], call: Call) -> None:
        super().__init__()
        self.model, self.names, self.call = model, names, map_tensors(lambda _: _SLOT, _sorted(call))

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        rest = iter(tensors)
        arguments, named = map_tensors(lambda _: next(rest), self.call)
        heads = gather(self.model(*arguments, **named))
        return [heads[name] for name in self.names]


@contextmanager
def _giving_heads(model: nn.Module, names: list[str], call: Call) -> Iterator[None]:
    """Eval mode, but for the one ``training`` flag that brings the heads."""
    found: dict[str, Tensor] = {}
    for where in (False, True):
        with all_heads(model, where):
            found = gather(model(*call[0], **call[1]))
            if found.keys() >= set(names):
                _require_class_logits({name: found[name] for name in names}, len(tensors_in(call)[0]))
                yield
                return
    missing = [name for name in names if name not in found]
    raise SupervisionError(f"The network has no head {listing(missing)}. Its heads are {listing(found)}.")


def _require_class_logits(heads: dict[str, Tensor], count: int) -> None:
    shapes = {head.shape for head in heads.values()}
    if len(shapes) > 1 or any(len(shape) != 2 or shape[0] != count or shape[1] < 2 for shape in shapes):
        raise SupervisionError(
            f"Exits are logits (B, C) of the same two or more classes, but got {_shown(((), heads))}."
        )


def _sorted(call: Call) -> Call:
    return call[0], dict(sorted(call[1].items()))


def _in_order(call: Call) -> list[Tensor]:
    return tensors_in(_sorted(call))


def _form_of(call: Call) -> Any:
    return map_tensors(lambda tensor: tensor.shape[1:], call)


def _shown(call: Call) -> str:
    return f"({', '.join([*map(describe, call[0]), *(f'{key}={describe(value)}' for key, value in call[1].items())])})"


def _varied(example: Call, count: int, like: Tensor) -> Call:
    """Different samples like the example: real numbers move halfway to noise in 0..1, and tokens are shifted."""
    generator = torch.Generator().manual_seed(0)

    def vary(one: Tensor) -> Tensor:
        if one.is_floating_point():
            noise = torch.rand(count, *one.shape[1:], generator=generator)
            return ((one.cpu() + noise) / 2).to(like.device, like.dtype if like.numel() else one.dtype)
        return torch.cat([one.roll(shift, -1) for shift in range(count)]).to(like.device)

    varied: Call = map_tensors(vary, example)
    return varied
