"""``deepsup-evaluate``."""

import csv
from collections.abc import Sized
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ..supervision._errors import listing
from ..supervision._patterns import as_patterns
from ..training._keeper import KeeperMixin
from ..training._module import Orders, give_orders
from . import _command
from ._arguments import CommandLine
from ._build import check_facts
from ._config import key_of, typed_overrides
from ._data import paths_in
from ._paths import local
from ._report import as_json, number, say, say_what_was_scored, show_table
from ._restore import restore
from ._same_split import SameSplit
from ._trainer import build_trainer, has_loader

Table = dict[str, dict[str, float]]  # by head, then by score


def main() -> None:
    _command.run(evaluate, "evaluate")


def evaluate(composed: DictConfig, line: CommandLine) -> None:
    output = None if composed.get("output") is None else local("output", composed.output)
    if output is not None and output.suffix.lower() not in (".csv", ".json"):
        raise ValueError(f"output must name a .csv or a .json file, but is {output.name}.")
    if output is not None and output.name == "scores.json" and output.with_name("config.yaml").exists():
        raise ValueError(f"{output} is that run's own record. Choose another file with output=.")
    module, data, config, record = restore(composed, with_data=True)
    data.setup = SameSplit(data, record)
    check_facts(data, record["from_data"])
    split = composed.split or ("test" if has_loader(data, "test") else "val")
    if split not in ("val", "test") or not has_loader(data, split):
        splits = [name for name in ("val", "test") if has_loader(data, name)]
        raise ValueError(f"{type(data).__name__} has no split {split!r}. It has: {listing(splits)}.")
    give_orders(module, Orders(metric_heads=as_patterns(composed.heads, "heads")))
    module.criterion.side_weight = 1.0  # the table shows unweighted losses, of heads that were switched off too
    trainer = build_trainer(composed, module)
    results = (trainer.test if split == "test" else trainer.validate)(module, datamodule=data, verbose=False)
    if not trainer.is_global_zero:
        return
    if not any(results):
        raise ValueError(f"The {split} split is empty. Check data.root, or choose the other split.")
    tables = next(c for c in trainer.callbacks if isinstance(c, KeeperMixin)).evaluation.by_head
    for table in tables:
        if not table:
            raise ValueError(f"heads={composed.heads} matches no head that the network returns in eval mode.")
        columns = _columns(table)
        show_table(["head", *columns], ([head, *map(number, map(row.get, columns))] for head, row in table.items()))
    dataset = getattr(trainer.test_dataloaders if split == "test" else trainer.val_dataloaders, "dataset", None)
    size = f"has {len(dataset):,} samples" if isinstance(dataset, Sized) else "was scored"
    say(f"The {split} split {size}.")
    say_what_was_scored(trainer, data, config, [split])
    _say_what_is_left_of_training(OmegaConf.create(record["config"]), config)
    if output is not None:
        _write(output, tables)
        say(f"Wrote {output}")


def _say_what_is_left_of_training(before: DictConfig, now: DictConfig) -> None:
    old, new = paths_in(before), paths_in(now)
    typed = set(map(key_of, typed_overrides()))
    if any(old.get(key) != path for key, path in new.items() if key in typed):
        for key in [key for key, path in new.items() if key not in typed and old.get(key, path) == path]:
            say(
                f"Warning: {key} is still that of training, {new[key]}. If the split comes from there, these are no "
                f"scores of the new data. Give {key} too, or {key}=null."
            )


def _columns(table: Table) -> list[str]:
    return list(dict.fromkeys(name for scores in table.values() for name in scores))


def _write(path: Path, tables: list[Table]) -> None:
    """In full precision. Several loaders share the table, and their columns end as their tags do."""
    joined: Table = {}
    for index, table in enumerate(tables):
        suffix = f"/dataloader_idx_{index}" * (len(tables) > 1)
        for head, scores in table.items():
            joined.setdefault(head, {}).update({name + suffix: value for name, value in scores.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix.lower() == ".json":
            file.write(as_json(joined))
        else:
            columns = _columns(joined)
            rows: list[Any] = [[head, *map(scores.get, columns)] for head, scores in joined.items()]
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([["head", *columns], *rows])
