"""``deepsup-evaluate``."""

from collections.abc import Sized
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ..._spreadsheet import write_csv
from ...recipes._data._base import CaseData
from ...supervision._errors import first_line, listing
from ...supervision._patterns import as_patterns
from ...supervision._ranks import from_every_rank
from ...training._command_options import CommandOptions
from ...training._module import set_command_options
from ...training._packages import is_a
from ...training.callbacks._bookkeeping import BookkeepingMixin
from .. import _command
from .._arguments import CommandLine
from .._build import check_facts
from .._config import key_of, typed_overrides
from .._data_identity import paths_in
from .._report import as_json, is_of_a_class, number, say, say_what_was_scored, show_table
from .._restore import restore
from .._same_split import SameSplit
from .._trainer import build_trainer, has_loader
from .._writing import write_whole
from ._cases import CaseScores
from ._exits import Exits, draw_exits
from ._head_costs import HeadCosts
from ._intervals import Intervals
from ._outputs import read_outputs

Table = dict[str, dict[str, float]]  # by head, then by score


def main() -> None:
    _command.run(evaluate, "evaluate")


def evaluate(composed: DictConfig, line: CommandLine) -> None:
    output, plot, worst, cases_file = read_outputs(composed)
    module, data, config, record = restore(composed, with_data=True)
    if isinstance(data, CaseData):
        data.prepare_data()  # its splits are asked for before the Trainer would fetch them
    data.setup = SameSplit(data, record)
    check_facts(data, record["from_data"])
    split = composed.split or ("test" if has_loader(data, "test") else "val")
    if split not in (splits := [name for name in ("train", "val", "test") if has_loader(data, name)]):
        raise ValueError(f"{type(data).__name__} has no split {split!r}. It has: {listing(splits)}.")
    if split == "train":
        _validate_on_training(data)
    options = CommandOptions(metric_heads=as_patterns(composed.heads, "heads"))
    set_command_options(module, options)
    # The table shows unweighted losses, of heads that were switched off too.
    module.criterion.side_weight, module.criterion.side_share = 1.0, None
    costs, intervals, cases = HeadCosts(options), Intervals(), CaseScores()
    trainer = build_trainer(composed, module, last=[costs, intervals, *([cases] if worst or cases_file else [])])
    results = (trainer.test if split == "test" else trainer.validate)(module, datamodule=data, verbose=False)
    if trainer.is_global_zero:
        if not any(results):
            raise ValueError(f"The {split} split is empty. Check data.root, or choose the other split.")
        tables = _report_heads(trainer, costs, composed.heads)
        intervals.report(tables[0])
        _say_size(trainer, split)
        say_what_was_scored(trainer, data, config, ["test" if split == "test" else "val"])
        _say_what_is_left_of_training(OmegaConf.create(record["config"]), config)
        if output is not None:
            _write(output, "head", tables)
        if worst or cases_file:
            cases.report(worst, cases_file)

    exits = costs.exits if costs.exits is not None and any(costs.exits.predictions.values()) else None
    if all(from_every_rank(exits is not None)) and exits is not None:
        can_calibrate = split == "test" and has_loader(data, "val") and not getattr(data, "tests_on_val", False)
        failure = _validate(trainer, module, data) if can_calibrate else None
        exits.gather()
        if trainer.is_global_zero:
            _report_exits(exits, failure, output, plot)
    elif plot is not None and trainer.is_global_zero:
        say("There is no plot: it shows exits, which need side heads of class logits that cost less than the main one.")


def _say_size(trainer: Any, split: str) -> None:
    loader = trainer.test_dataloaders if split == "test" else trainer.val_dataloaders
    drawn = getattr(loader, "sampler" if trainer.world_size == 1 else "dataset", None)
    say(f"The {split} split " + (f"has {len(drawn):,} samples." if isinstance(drawn, Sized) else "was scored."))


def _validate_on_training(data: Any) -> None:
    def loader() -> Any:
        if isinstance(data, CaseData):
            return data.unaugmented_dataloader()
        data.setup("fit")
        say("The training split is scored as training gets it, with any augmentation.")
        return data.train_dataloader()

    data.val_dataloader = loader


def _report_heads(trainer: Any, costs: HeadCosts, heads: Any) -> list[Table]:
    tables = next(c for c in trainer.callbacks if isinstance(c, BookkeepingMixin)).evaluation.by_head
    for table in tables:
        if not table:
            raise ValueError(
                f"heads={heads} matches no head that the network returns in eval mode. For those that it returns in "
                "training only, add module.eval_heads=true."
            )
        for head in table.keys() & costs.costs.keys():
            table[head] |= costs.costs[head]._asdict()
            if is_a(trainer.strategy, "ModelParallelStrategy"):
                del table[head]["parameters"]  # gathered weights are not the parameters that were marked
        _show("head", table)
    if costs.failure is not None:
        say(f"The heads' parameters and FLOPs could not be counted: {costs.failure}.")
    return tables


def _validate(trainer: Any, module: Any, data: Any) -> str | None:
    """Why it failed, if it did. Many data modules make their validation split in the stage "fit" alone."""
    try:
        try:
            trainer.validate(module, datamodule=data, verbose=False)
        except AttributeError:
            data.setup("fit")
            trainer.validate(module, datamodule=data, verbose=False)
    except Exception as error:
        return first_line(error)
    return None


def _report_exits(exits: Exits, failure: str | None, output: Path | None, plot: Path | None) -> None:
    if failure is not None:
        say(f"Exits are not reported, as the validation split, which sets their thresholds, failed: {failure}.")
        return
    if not exits.are_apart():
        say("Exits are reported where thresholds can be set on a validation split, and tried on another: test.")
        return
    table = exits.table()
    say("\nEarly exits on the test split, with thresholds set on the validation split for each max_drop:")
    _show("max_drop", table)
    if output is not None:
        _write(output.with_stem(f"{output.stem}-exits"), "max_drop", [table])
    if plot is None:
        say("plot=FILE.png draws this table.")
    else:
        draw_exits(table, plot)
        say(f"Wrote {plot}")


def _show(rows: str, table: Table) -> None:
    def cell(column: str, value: float | None) -> str:
        if value is not None and column.startswith("threshold/"):
            return f"{value:.7g}"
        return f"{value:,.0f}" if value is not None and column in ("parameters", "flops") else number(value)

    columns = [column for column in _columns(table) if not is_of_a_class(column)]
    show_table([rows, *columns], ([name, *(cell(c, row.get(c)) for c in columns)] for name, row in table.items()))
    by_class = [column for column in _columns(table) if is_of_a_class(column)]
    for score in dict.fromkeys(column.partition("/")[0] for column in by_class):
        own = [column for column in by_class if column.startswith(f"{score}/")]
        lines = ([column.partition("/")[2], *(number(row.get(column)) for row in table.values())] for column in own)
        show_table([f"{score.removeprefix('class_')} by class", *(f"{rows} {name}" for name in table)], lines)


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


def _write(path: Path, rows: str, tables: list[Table]) -> None:
    """Write the tables in full precision. Several loaders share one, and their columns end as their tags do."""
    joined: Table = {}
    for index, table in enumerate(tables):
        suffix = f"/dataloader_idx_{index}" * (len(tables) > 1)
        for head, scores in table.items():
            joined.setdefault(head, {}).update({name + suffix: value for name, value in scores.items()})
    if path.suffix.lower() == ".json":
        write_whole(path, as_json(joined))
    else:
        columns = _columns(joined)
        names = {name: float(name) if rows == "max_drop" and name[0].isdigit() else name for name in joined}
        write_csv(path, [rows, *columns], ([names[name], *map(row.get, columns)] for name, row in joined.items()))
    say(f"Wrote {path}")
