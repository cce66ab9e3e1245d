"""``deepsup-export``."""

import importlib.util
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from ..._extras import require
from ...heads._export import Example, OneHead, export_pruned
from ...supervision._errors import SupervisionError
from ...supervision._nested import as_arguments, tensors_in
from ...training._module import heads_of, inferred, trained_inputs
from .. import _command
from .._arguments import CommandLine
from .._paths import local
from .._report import say
from .._restore import pick_head, restore
from .._writing import replacing
from ._description import numbered, write_description
from ._export_weights import export_weights

Runner = Callable[[Example], list[Tensor]]

_TOLERANCE = 1e-4  # of the output's largest value, or absolute below 1


def main() -> None:
    _command.run(export, "export")


def export(composed: DictConfig, line: CommandLine) -> None:
    if composed.get("format") not in (None, "pt2", "onnx", "weights"):
        raise ValueError(f"format must be pt2, onnx or weights, but is {composed.format!r}.")
    module = restore(composed).module
    if composed.get("format") == "weights":
        export_weights(module, composed)
        return
    pattern = None if composed.head is None else str(composed.head)
    paths = _paths(composed, pattern)
    specs = _input_specs(module, composed)
    examples = _examples(specs, dynamic=composed.dynamic)
    example = examples[0]

    def run(inputs: Any) -> Any:
        outputs = inferred(module, as_arguments(inputs), all_heads=pattern is not None, whole=True)
        return pick_head(heads_of(module, outputs, example), pattern).value

    model = OneHead(module, run).eval()
    with torch.no_grad():
        first = tensors_in(model(*example.inputs, **example.named))  # a wrong head name is best reported before tracing
    # Tracing may leave the network changed: DynUNet's layers then fill another list of heads than it reads.
    trials = [(example, first), *((each, _output_of(model, each)) for each in examples[1:] if composed.dynamic)]
    for name in ("torch.onnx", "torch.export", "torch.fx.experimental.symbolic_shapes", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporters' remarks on their own insides; the results are checked below
        program = export_pruned(model, example, dynamic=composed.dynamic)
        kept = sum(parameter.numel() for parameter in program.parameters())
        say(f"The head needs {kept:,} of {sum(p.numel() for p in module.parameters()):,} parameters.")
        for path in paths:
            with replacing(path) as partial:  # only a checked file gets the name
                verdicts = list(_compare(_WRITERS[path.suffix](program, partial), trials))
            say(f"Wrote {path}")
            for verdict in verdicts:
                say(f"  {verdict}")
            write_description(path, module, specs, dynamic=composed.dynamic)


def _paths(composed: DictConfig, pattern: str | None) -> list[Path]:
    checkpoint, wanted = local("ckpt_path", composed.ckpt_path), composed.get("format")
    name = checkpoint.stem + (
        "" if pattern is None else "-" + re.sub(r"[^\w-]", lambda m: f"%{ord(m[0]):02X}", pattern)
    )
    output = checkpoint.with_name(name) if composed.output is None else local("output", composed.output)
    if output.suffix.lower() in _WRITERS:
        if wanted not in (None, output.suffix.lower()[1:]):
            raise ValueError(f"format={wanted} does not go with a file named {output.name}. Leave one of them out.")
        return [output.with_suffix(output.suffix.lower())]
    output = output / name if output.is_dir() else output
    suffixes = list(_WRITERS) if wanted is None else [f".{wanted}"]
    if wanted is None and importlib.util.find_spec("onnxruntime") is None:
        say("No ONNX file is written. For that, in the deepsup checkout, run: pip install '.[export]'")
        suffixes.remove(".onnx")
    return [output.with_name(output.name + suffix) for suffix in suffixes]


def _input_specs(module: Any, composed: DictConfig) -> list[dict[str, Any]]:
    """The shape and dtype of each input to export with.

    They are those of training, unless ``input_shape`` gives one for each, or one for all that are shaped as the first.
    """
    specs = trained_inputs(module) or []
    if composed.input_shape is None:
        if not specs:
            raise ValueError("The checkpoint does not say what goes into the network. Give input_shape=[1,3,224,224].")
        return specs
    shapes = OmegaConf.to_container(composed, resolve=False)["input_shape"]  # type: ignore[call-overload,index]
    if _is_shape(shapes):
        old = [spec["shape"] for spec in specs] or [shapes]
        shapes = [shapes if shape == old[0] else [shapes[0], *shape[1:]][: len(shape)] for shape in old]
    elif not (isinstance(shapes, list) and shapes and all(map(_is_shape, shapes))):
        raise ValueError(f"input_shape is a shape such as [1,3,224,224], or a list of one for each input: {shapes}.")
    if specs and len(shapes) != len(specs):
        raise ValueError(f"The network takes {len(specs)} inputs, but input_shape has {len(shapes)} shapes.")
    specs = specs or [{"dtype": "float32"}] * len(shapes)
    return [spec | {"shape": shape} for spec, shape in zip(specs, shapes, strict=True)]


def _is_shape(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(side, int) and side > 0 for side in value)


def _examples(specs: list[dict[str, Any]], *, dynamic: bool) -> list[Example]:
    """Random inputs: the one to trace, another batch size, another image size, and an odd one."""
    generator = torch.Generator().manual_seed(0)

    def tensor(spec: dict[str, Any], batch: int | None, growth: tuple[int, ...]) -> Tensor:
        dtype = getattr(torch, spec["dtype"])
        shape = [batch or spec["shape"][0], *spec["shape"][1:]][: len(spec["shape"])]
        are_tokens = len(shape) == 2 and "name" in spec and not dtype.is_floating_point
        first = 1 if are_tokens else 2
        shape[first:] = [n + growth[i % len(growth)] for i, n in enumerate(shape[first:])]
        if are_tokens:  # as a mask, this pads every other row; one with no padding may take a shortcut
            return (torch.arange(shape[1]) < shape[1] - torch.arange(shape[0])[:, None] % 2).to(dtype)
        return torch.rand(shape, generator=generator).to(dtype)

    def make(batch: int | None, growth: tuple[int, ...]) -> Example:
        made = [(spec.get("name"), tensor(spec, batch, growth)) for spec in specs]
        return Example(tuple(x for name, x in made if name is None), {n: x for n, x in made if n is not None})

    # A traced axis of length 1 would be fixed at 1.
    return [make(2 if dynamic else None, (0,)), make(3, (0,)), make(1, (32, 64)), make(1, (5, 3))]


def _output_of(model: OneHead, example: Example) -> list[Tensor] | None:
    try:
        with torch.no_grad():
            return tensors_in(model(*example.inputs, **example.named))
    except (RuntimeError, ValueError, AssertionError, IndexError):
        return None


def _compare(runner: Runner, trials: list[tuple[Example, list[Tensor] | None]]) -> Iterator[str]:
    for i, (example, expected) in enumerate(trials):
        shapes = " and ".join(str(tuple(x.shape)) for x in example.tensors)
        if expected is None:
            yield f"{shapes}: the network itself does not take this size"
            continue
        try:
            found = runner(example)
        except Exception as error:
            if i == 0:
                raise
            yield f"{shapes}: refused by the exported model ({str(error).splitlines()[0][:120]})"
            continue
        for got, wanted in zip(found, expected, strict=True):
            difference = float((got - wanted).abs().max()) if got.shape == wanted.shape else torch.inf
            if not difference <= _TOLERANCE * max(1.0, float(wanted.abs().max())):
                raise SupervisionError(
                    f"On {shapes} the exported model differs from the original by {difference:.3g}, so it was not "
                    "written. Its forward may depend on sizes or on chance: try dynamic=false with input_shape=[...]."
                )
        yield f"{shapes}: agrees with the original"


def _write_program(program: Any, path: Path) -> Runner:
    with path.open("wb") as file:
        torch.export.save(program, file)
    with path.open("rb") as file:
        loaded = torch.export.load(file).module()
    return lambda example: [tensor.detach() for tensor in tensors_in(loaded(*example.inputs, **example.named))]


def _write_onnx(program: Any, path: Path) -> Runner:
    runtime = require("onnxruntime", "export")
    require("onnxscript", "export")
    inputs, outputs = program.graph_signature.user_inputs, program.graph_signature.user_outputs
    keywords = list(program.example_inputs[1])
    names = {
        "input_names": keywords or numbered("input", len(inputs)),
        "output_names": numbered("output", len(outputs)),
    }
    converted: Any = torch.onnx.export(program, dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    converted.save(path)
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # a refused size is reported by the caller
    session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def run(example: Example) -> list[Tensor]:
        feed = {name: value.numpy() for name, value in zip(names["input_names"], example.tensors, strict=True)}
        return list(
            map(torch.from_numpy, session.run(None, {spec.name: feed[spec.name] for spec in session.get_inputs()}))
        )

    return run


_WRITERS = {".pt2": _write_program, ".onnx": _write_onnx}
