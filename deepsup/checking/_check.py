"""``check``: two dry steps, and everything that they show to be wrong."""

import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._autograd_nodes import GraphNode, leaves_of, nodes_below
from .._preserve import preserved
from .._torch_private import allow_second_backward, function_of
from ..gradients._probing import norm_of
from ..supervision._criterion import DeepSupervisionLoss, engine_of, require_criterion
from ..supervision._engine import NO_GRADIENT, ScoreFunction, Step
from ..supervision._errors import SupervisionError, first_line, listing
from ..supervision._inputs import call
from ..supervision._nested import computed, map_tensors, tensors_in
from ..supervision._ranks import this_rank_only
from ..supervision._traits import loss_name
from ..supervision.scoring._entry import Entry, HeadLoss
from . import _functions, _heads, _mismatches
from ._report import Findings, Report, Row


def check(
    model: nn.Module, criterion: DeepSupervisionLoss, inputs: Any, targets: Any, *, surrogate: Iterable[Any] = ()
) -> Report:
    """Run two training steps without an optimizer, and one pass in eval mode, and report all that is wrong with them.

    Weights, gradients, buffers, modes and the random state are afterwards as they were.

    Args:
        model: The network. One in eval mode is put into training mode for the check.
        criterion: What scores its outputs.
        inputs: One batch. A tuple is unpacked into ``forward``, and so is a mapping of its keywords.
        targets: That batch's targets.
        surrogate: Autograd Functions, or functions of an ``ExternalLoss``, or their names, whose gradient differs
            from the true one on purpose. Only the comparison with finite differences is skipped.

    >>> report = check(nn.Linear(3, 1), DeepSupervisionLoss(nn.MSELoss()), torch.ones(2, 3), torch.zeros(2, 1))
    >>> report.problems
    []
    """
    require_criterion(criterion)
    named = [surrogate] if isinstance(surrogate, str) or callable(surrogate) else surrogate
    surrogates = {item if isinstance(item, str) else loss_name(getattr(item, "fn", item)) for item in named}
    allow_second_backward()
    with preserved(model, criterion), this_rank_only(), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
        return _DrySteps(model, criterion, inputs, targets, surrogates).run()


class _DrySteps:
    def __init__(
        self, model: nn.Module, criterion: DeepSupervisionLoss, inputs: Any, targets: Any, surrogates: set[str]
    ):
        self._model, self._criterion = model, criterion
        self._batch = (inputs, targets)
        self._surrogates = surrogates
        self._findings = Findings()
        owners = {**dict(criterion.named_modules(prefix="criterion")), **dict(model.named_modules())}
        self._modules = {module: name for name, module in owners.items()}
        self._parameters = {
            parameter: f"{name}.{key}".lstrip(".")
            for module, name in self._modules.items()
            for key, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad
        }

    def run(self) -> Report:
        findings = self._findings
        if not self._model.training:
            self._model.train()
        with _functions.recording(self._model) as calls:
            step = self._first_step()
        breaking = _functions.examine(calls, self._surrogates, findings)
        if step is not None:
            total, weighted = step
            graph = nodes_below(total.grad_fn)
            self._find_unreached(self._backward(weighted, breaking) | set(leaves_of(graph)))
            self._find_kept(graph, {row.head for row, _ in weighted})
            self._compare_eval_mode()
        return findings.report()

    def _forward(self) -> tuple[Any, Any]:
        inputs, targets = map_tensors(lambda tensor: tensor.detach().clone(), self._batch)
        return computed(call(self._model, inputs)), targets

    def _first_step(self) -> tuple[Tensor, list[tuple[Row, Tensor]]] | None:
        """The total, and the weighted loss of each head that could be scored."""
        findings = self._findings
        try:
            outputs, targets = self._forward()
        except Exception as error:
            frames = [f for f in traceback.extract_tb(error.__traceback__) if "site-packages" not in f.filename]
            where = "".join(f" at {frame.filename}:{frame.lineno}" for frame in frames[-1:])
            findings.add("Forward", f"it raises {first_line(error)}{where}.", _forward_advice(error))
            return None
        try:
            step = self._step(outputs, targets, self._examine)
        except SupervisionError as error:
            findings.add_error("Criterion", error)
            return None
        _mismatches.examine(step.plan, self._model, self._batch[0], findings)
        self._trained = step.plan
        result = step.breakdown
        weighted = [
            (row, result.losses[row.head] * result.weights[row.head])
            for row in findings.rows
            if row.head in step.scores
        ]
        return result.total, weighted

    def _step(self, outputs: Any, targets: Any, scorer: ScoreFunction) -> Step:
        """The criterion's own step, with the scoring in our hands."""

        def note(message: str) -> None:
            if NO_GRADIENT not in message:  # which is among the problems
                self._findings.note(message)

        with engine_of(self._criterion).trial(scorer, note) as steps:
            self._criterion(outputs, targets)
        return steps[-1]

    def _examine(self, entries: list[Entry]) -> tuple[dict[str, HeadLoss], None]:
        """Score each entry by itself, so that one fault hides no other."""
        examined = [_heads.examine(entry, self._surrogates, self._findings) for entry in entries]
        self._findings.rows += [row for row, _ in examined]
        return {row.head: score for row, score in examined if score is not None}, None

    def _backward(self, weighted: list[tuple[Row, Tensor]], breaking: set[Any]) -> set[Tensor]:
        """Fill in each head's gradient norm. Returns the parameters that got a gradient."""
        reached: set[Tensor] = set()
        for row, loss in weighted:
            place = f"Head {row.head!r}"
            if not loss.requires_grad:
                continue
            explained = any(function_of(node) in breaking for node in nodes_below(loss.grad_fn))
            try:
                loss.backward(retain_graph=True)  # not autograd.grad, which reentrant checkpointing refuses
            except Exception as error:
                if not explained:
                    self._findings.add(place, f"its backward raises {first_line(error)}.", _advice(error))
                continue
            finally:
                gradients = {parameter: parameter.grad for parameter in self._parameters if parameter.grad is not None}
                for parameter in gradients:
                    parameter.grad = None
            reached |= gradients.keys()
            norms = {p: float(norm_of(gradient)) for p, gradient in gradients.items()}
            norm = sum(value * value for value in norms.values()) ** 0.5
            row.grad_norm = f"{norm:.4g}"
            if norm == 0 and loss.item() != 0:
                fix = "Look for dead activations, a factor of 0, or rounding between its layers and the loss."
                self._findings.add(place, "its gradient is exactly zero.", fix)
            elif not norm < torch.inf and loss.isfinite() and not explained:
                broken = [self._parameters[p] for p, value in norms.items() if not value < torch.inf]
                fix = "Look for sqrt, log, norm or division at 0 behind it; debug=anomaly names the operation."
                self._findings.add(place, f"its gradient is not finite for {listing(broken[-3:])}.", fix)
        return reached

    def _compare_eval_mode(self) -> None:
        """Validation can't see a softmax that only eval mode applies. Here the output has a graph that shows it."""
        self._model.eval()
        try:
            outputs, targets = self._forward()
            plan = engine_of(self._criterion).replay(self._criterion, outputs, targets, self._trained)
        except Exception as error:  # a module's infer may make up for it
            self._findings.note(f"the output of forward in eval mode can't be scored: {first_line(error)}.")
            return
        _mismatches.examine_eval_mode(plan, self._trained, self._findings)

    def _find_unreached(self, reached: set[Tensor]) -> None:
        by_module: dict[str, list[str]] = {}
        for parameter, name in self._parameters.items():
            if parameter not in reached:
                by_module.setdefault(name.rpartition(".")[0], []).append(name)
        for module, names in by_module.items():
            self._findings.add(
                f"Module {module or type(self._model).__name__!r}",
                f"no head reaches {listing(names)}, which DDP would reject at the second step.",
                "Remove or freeze it, or supervise the head that it feeds (weight 0 will do).",
            )

    def _find_kept(self, first: list[GraphNode], scored: set[str]) -> None:
        """A second step whose graph runs into that of the first."""
        holders = [
            (f"{name}.{key}".lstrip("."), tensor.grad_fn)
            for module, name in self._modules.items()
            for key, value in (*vars(module).items(), *module.named_buffers(recurse=False))
            for tensor in (tensors_in(value) if key not in ("_buffers", "_parameters") else ())
        ]
        try:
            outputs, targets = self._forward()
            step = self._step(
                outputs, targets, lambda entries: ({e.name: e.score() for e in entries if e.name in scored}, None)
            )
            second = set(nodes_below(step.breakdown.total.grad_fn))
        except Exception as error:
            self._findings.add("Second step", f"it raises {first_line(error)}.", "Look for state that forward keeps.")
            return
        if shared := {node for node in first if node in second and not hasattr(node, "variable")}:
            names = [name for name, node in holders if node in shared]
            self._findings.add(
                f"Attribute {listing(names)}" if names else "A tensor outside the model's attributes",
                "it is kept from one step, and the next step's backward reaches its graph, which is freed by then.",
                "Store tensor.detach(), or compute it anew in each forward.",
            )


def _forward_advice(error: Exception) -> str:
    if "dirty" in str(error) or "leaf Variable that requires grad" in str(error):
        return "Give ctx.mark_dirty only inputs that forward changes and returns, and no parameter. Or work on a copy."
    if isinstance(error, TypeError) and "required positional argument" in str(error):
        return "Give several inputs as a tuple; in a batch, nest them, as in ((a, b), target)."
    return "Check the input's shape and dtype."


def _advice(error: Exception) -> str:
    if "modified by an inplace operation" in str(error):
        return "Replace the in-place operation on that output (x += y, inplace=True) with one that makes a new tensor."
    if "a second time" in str(error):
        return "A tensor from before this step is in the graph. Store tensor.detach(), or compute it anew in forward."
    return "torch.autograd.set_detect_anomaly(True) shows the line of forward that it belongs to."
