"""Custom ``autograd.Function`` calls: recorded in a forward pass, then each examined by itself."""

import functools
import inspect
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from .._random_state import RandomState, random_state, set_random_state
from ..supervision._errors import first_line
from ..supervision._nested import tensors_in
from ._differences import Incomparable, disagreement
from ._report import Findings, plural

_CALLS_EXAMINED = 8  # of each Function


@dataclass
class Call:
    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    random: RandomState
    module: str

    @property
    def place(self) -> str:
        return f"Function {self.function.__name__}" + (f" in module {self.module!r}" if self.module else "")

    def replay(self, arguments: list[Any]) -> tuple[Any, ...]:
        """The outputs on copies of ``arguments``, with the random numbers of the recorded call."""
        set_random_state(self.random)
        outputs = self.function.apply(*(a.clone() if isinstance(a, Tensor) else a for a in arguments), **self.keywords)
        return outputs if isinstance(outputs, tuple) else (outputs,)


@contextmanager
def recording(model: nn.Module) -> Iterator[list[Call]]:
    """Collects the calls of Functions that are neither torch's nor ours."""
    calls: list[Call] = []
    names, running = {module: name for name, module in model.named_modules()}, [""]

    def spy_on(function: Any) -> Any:
        forward, count = function.forward, itertools.count()

        @functools.wraps(forward)
        def spy(*given: Any, **keywords: Any) -> Any:
            arguments = given[1:] if given and isinstance(given[0], FunctionCtx) else given
            if any(map(_trained, arguments)) and next(count) < _CALLS_EXAMINED:
                calls.append(Call(function, tuple(map(_copy, arguments)), keywords, random_state(), running[-1]))
            return forward(*given, **keywords)

        return staticmethod(spy)

    def enter(module: nn.Module, _: Any) -> None:
        running.append(names.get(module, running[-1]))

    def leave(*_: Any) -> None:
        running.pop()

    # On forward, not on apply, to also catch aliases such as `maxout = Maxout.apply`.
    spies = {function: spy_on(function) for function in _foreign_subclasses(torch.autograd.Function)}
    with ExitStack() as stack:
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))
        stack.enter_context(nn.modules.module.register_module_forward_hook(leave, always_call=True))
        for function, spy in spies.items():
            stack.enter_context(mock.patch.object(function, "forward", spy))
        yield calls


def _foreign_subclasses(base: Any) -> Iterator[type]:
    for function in base.__subclasses__():
        if function.__module__.partition(".")[0] not in ("torch", "deepsup"):
            yield function
        yield from _foreign_subclasses(function)


def _copy(value: Any) -> Any:
    return value.detach().clone().requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value


def examine(calls: list[Call], surrogates: set[str], findings: Findings) -> set[Any]:
    """Report each Function's faults once, at the first call that shows them.

    Returns the Functions that break a backward pass, as against giving it a wrong gradient.
    """
    breaking, wrong = set(), set()
    for call in calls:
        if call.function in breaking or call.function in wrong:
            continue
        before = len(findings.problems)
        runs = _backward_runs(call, findings)
        if len(findings.problems) > before:
            breaking.add(call.function)
        if runs and call.function.__name__ not in surrogates:
            _compare(call, findings)
        if len(findings.problems) > before:
            wrong.add(call.function)
    return breaking


def _trained(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _backward_runs(call: Call, findings: Findings) -> bool:
    try:
        outputs = call.replay(list(call.arguments))
    except Exception:
        return False  # the forward pass has reported this
    _examine_dirty(call, findings)
    inputs, trained = list(filter(_trained, call.arguments)), list(filter(_trained, outputs))
    if not trained:
        return False
    context: Any = trained[0].grad_fn
    seeds = [torch.randn_like(output) for output in trained]
    try:
        saved = [*tensors_in(context.saved_tensors), *tensors_in(vars(context))]
        before = [tensor.detach().clone() for tensor in (*saved, *seeds)]
        gradients = torch.autograd.grad(trained, inputs, seeds, retain_graph=True, allow_unused=True)
    except Exception as error:
        findings.add(
            call.place, *_explain(error, call.function.backward, len(call.arguments) + len(call.keywords), len(outputs))
        )
        return False
    changed = [not torch.allclose(now, then, 0, 0, True) for now, then in zip((*saved, *seeds), before, strict=True)]
    if any(changed[: len(saved)]):
        what = "backward changes a saved tensor in place, which other operations or a second backward still need."
        findings.add(call.place, what, "Work on a copy, or use the out-of-place operation (mul for mul_).")
    if any(changed[len(saved) :]):
        what = "backward changes the incoming gradient in place, which other branches of the graph may share."
        findings.add(call.place, what, "Return a new tensor: grad * mask, not grad.mul_(mask) or grad[...] = 0.")
    finite = all(tensor.isfinite().all() for tensor in (*inputs, *trained))
    if finite and not all(g.to_dense().isfinite().all() for g in gradients if g is not None):
        findings.add(call.place, "backward returns a gradient that is not finite.", "Guard its divisions and logs.")
    for index, output in enumerate(outputs if len(trained) > 1 else ()):
        if _trained(output) and torch.equal(output, output.round()) and _is_ignored(call, index):
            what = f"output {index} holds whole numbers and backward ignores its gradient, yet it claims to have one."
            findings.add(call.place, what, "Call ctx.mark_non_differentiable on it in forward.")
    return True


def _examine_dirty(call: Call, findings: Findings) -> None:
    """An input that ``forward`` changes in place must be marked, or autograd goes on using its old history."""
    set_random_state(call.random)
    copies = [a.clone() if isinstance(a, Tensor) else a for a in call.arguments]
    histories = [getattr(copy, "grad_fn", None) for copy in copies]
    call.function.apply(*copies, **call.keywords)
    for index, (before, after, history) in enumerate(zip(call.arguments, copies, histories, strict=True)):
        if _trained(before) and after.grad_fn is history and not torch.allclose(before, after, 0, 0, True):
            what = f"forward changes input {index} in place, and does not say so."
            findings.add(call.place, what, "Call ctx.mark_dirty on that input and return it, or work on a copy.")


def _is_ignored(call: Call, index: int) -> bool:
    output, inputs = call.replay(list(call.arguments))[index], list(filter(_trained, call.arguments))
    with suppress(Exception):
        gradients = torch.autograd.grad(output, inputs, torch.randn_like(output), allow_unused=True)
        return not any(gradient.any() for gradient in gradients if gradient is not None)
    return False


def _fits(backward: Any, outputs: int) -> bool:
    try:
        inspect.signature(backward).bind(*range(1 + outputs))
    except TypeError:
        return False
    return True


def _explain(error: Exception, backward: Any, inputs: int, outputs: int) -> tuple[str, str]:
    text = first_line(error)
    if isinstance(error, TypeError) and "positional argument" in text and not _fits(backward, outputs):
        return (
            f"backward takes the wrong number of gradients: forward has {plural(outputs, 'output')} ({text}).",
            f"Give it ctx and {outputs} more: one for each output, the non-differentiable ones too.",
        )
    if "incorrect number of gradients" in text:
        return (
            f"backward returns the wrong number of gradients: forward has {plural(inputs, 'input')} ({text}).",
            f"Return {inputs}: one for each input, with None for those that need none.",
        )
    return f"backward raises {text}.", "Call it on a small input, as torch.autograd.gradcheck does, and fix that."


def _compare(call: Call, findings: Findings) -> None:
    for index, argument in enumerate(call.arguments):
        if not (_trained(argument) and argument.is_floating_point() and argument.numel()):
            continue
        try:
            found = _disagreement(call, index)
        except Incomparable as reason:
            findings.skip(call.place, reason)
            return
        if found:
            findings.add(
                call.place,
                f"its gradient for input {index} is wrong: {found}.",
                f"Correct backward (tied maxima share one gradient), or if it differs on purpose, pass "
                f"surrogate=[{call.function.__name__}].",
            )


def _disagreement(call: Call, index: int) -> str | None:
    """How one input's gradient differs from finite differences, in float64 if the Function takes that."""

    def in_precision(double: bool) -> str | None:
        floats = [isinstance(a, Tensor) and a.is_floating_point() for a in call.arguments]
        arguments = [a.double() if double and f else a for a, f in zip(call.arguments, floats, strict=True)]

        def function(x: Tensor) -> list[Tensor]:
            return list(filter(_trained, call.replay([*arguments[:index], x, *arguments[index + 1 :]])))

        return disagreement(function, arguments[index].detach())

    for double in (True, False):
        with suppress(RuntimeError, TypeError, ValueError, AssertionError):
            return in_precision(double)
    raise Incomparable("it raises on nearby values")
