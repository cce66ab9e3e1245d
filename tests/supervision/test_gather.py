import subprocess
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deepsup import DeepSupervisionLoss, SupervisionError, Term, gather

X = torch.zeros(2, 3)
Pair = namedtuple("Pair", ["first", "second"])


@dataclass(frozen=True)
class Record:
    first: Any
    second: Any = None


@dataclass
class ModelOutput(OrderedDict):
    """Like Hugging Face's: a dataclass that is also a dict of its fields that are set."""

    logits: Any = None
    hidden: Any = None

    def __post_init__(self):
        self.update({key: value for key, value in vars(self).items() if value is not None})


def containers(children):
    """Each is (the value, the names that it should give)."""

    def join(build, keys, parts):
        names = [f"{key}/{name}".rstrip("/") for key, (_, inner) in zip(keys, parts, strict=False) for name in inner]
        return build([value for value, _ in parts]), names

    two = st.lists(children, min_size=2, max_size=2)
    return st.one_of(
        st.lists(children, max_size=3).map(lambda parts: join(list, range(3), parts)),
        st.lists(children, max_size=3).map(lambda parts: join(tuple, range(3), parts)),
        two.map(lambda parts: join(lambda v: {"z": v[0], "a": v[1]}, "za", parts)),
        two.map(lambda parts: join(lambda v: Pair(*v), Pair._fields, parts)),
        two.map(lambda parts: join(lambda v: Record(*v), Pair._fields, parts)),
    )


leaves = st.sampled_from([(X, [""]), (X.half(), [""]), *[(v, []) for v in (None, 1.5, "text", X.long(), X.bool())]])


@given(containers(st.recursive(leaves, containers, max_leaves=12)))
def test_heads_are_named_by_their_paths_in_order(case):
    outputs, names = case
    assert list(gather(outputs)) == names


def test_a_bare_tensor_is_one_head():
    output = torch.zeros(8, 1, 16, 16)
    assert list(gather(output)) == ["main"]
    assert gather(output)["main"] is output


def test_a_model_output_keeps_its_type_when_parts_are_taken_out():
    seen = []
    criterion = DeepSupervisionLoss(lambda head, _: seen.append(head) or head.logits.sum(), heads=".", exclude="hidden")
    criterion(ModelOutput(X, [X, X]))
    assert type(seen[0]) is ModelOutput
    assert list(seen[0]) == ["logits"]


@pytest.mark.parametrize(
    ("heads", "exclude", "expected"),
    [
        ("**", (), ["out", "aux_1", "aux_2", "stacks/0/0", "stacks/0/1", "stacks/1/0", "stacks/1/1"]),
        ("aux_*", (), ["aux_1", "aux_2"]),
        ("stacks/**", "stacks/0", ["stacks/1/0", "stacks/1/1"]),
        ("stacks/-1/0", (), ["stacks/1/0"]),
        ("stacks/*", (), ["stacks/0", "stacks/1"]),
        ("**/1", "stacks/1", ["stacks/0/1"]),
        (["aux_2", "out"], (), ["out", "aux_2"]),
        (".", (), ["main"]),
        (-1, (), ["stacks"]),
    ],
)
def test_patterns(heads, exclude, expected):
    outputs = {"out": X, "aux_1": X, "aux_2": X, "stacks": [[X, X], [X, X]]}
    criterion = DeepSupervisionLoss(lambda *_: torch.ones(()), heads=heads, exclude=exclude)
    assert list(criterion.breakdown(outputs).losses) == expected


def test_odd_names_stay_distinct_and_each_can_be_chosen():
    names = ["a b", "a/b", "a.b", "[ab]", "a?b", "узел", "头", "-1", "..", "last"]
    outputs = {name: torch.full((1,), float(i), requires_grad=True) for i, name in enumerate(names)}
    assert list(gather(outputs)) == names
    for i, name in enumerate(names):
        criterion = DeepSupervisionLoss(Term(lambda head, _: head.sum(), heads=name, weights={name: 2}))
        assert criterion(outputs) == 2 * i


@pytest.mark.parametrize(
    ("outputs", "named"),
    [({"a/b": X, "a": {"b": X}}, "a/b"), ({0: X, "0": X}, "'0'"), ({"a*": X}, r"a\*"), ({".": [X]}, r"'\.'")],
)
def test_names_that_would_clash_are_refused(outputs, named):
    with pytest.raises(SupervisionError, match=named):
        gather(outputs)


def test_limits():
    loop = [X]
    loop.append({"again": loop})
    with pytest.raises(SupervisionError, match="holds itself at '1/again'"):
        gather(loop)
    deep = X
    for _ in range(32):
        deep = [deep]
    assert len(gather(deep)) == 1
    with pytest.raises(SupervisionError, match="over 32 deep"):
        gather([deep])
    assert len(gather([X] * 10_000)) == 10_000
    with pytest.raises(SupervisionError, match="over 10,000 heads"):
        gather([X] * 10_001)
    wide = [None]
    for _ in range(30):
        wide = [wide, wide]
    with pytest.raises(SupervisionError, match="over 100,000 containers"):
        gather(wide)


def test_importing_deepsup_loads_torch_alone():
    heavy = "{'pytorch_lightning', 'lightning', 'torchvision', 'torchmetrics', 'hydra', 'scipy', 'rich'}"
    code = f"import sys, deepsup, deepsup.losses; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
