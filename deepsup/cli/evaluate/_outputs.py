"""What ``deepsup-evaluate`` is asked to write, checked before anything is scored."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from omegaconf import DictConfig

from .._paths import local


class Outputs(NamedTuple):
    """The files for the heads' table, the exits' plot and the cases' table, and how many of the worst cases to list."""

    heads: Path | None
    plot: Path | None
    worst: int
    cases: Path | None


def read_outputs(config: DictConfig) -> Outputs:
    output, plot, cases = (
        None if config.get(key) is None else local(key, config[key]) for key in ("output", "plot", "cases")
    )
    if output is not None and output.suffix.lower() not in (".csv", ".json"):
        raise ValueError(f"output must name a .csv or a .json file, but is {output.name}.")
    if output is not None and output.name == "scores.json" and output.with_name("config.yaml").exists():
        raise ValueError(f"{output} is that run's own record. Choose another file with output=.")
    if plot is not None and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"plot must name a .png, .svg or .pdf file, but is {plot.name}.")
    if plot is not None and not find_spec("matplotlib"):
        raise ValueError("plot= needs matplotlib: pip install matplotlib")
    if not isinstance(worst := config.get("worst") or 0, int) or worst < 0:
        raise ValueError(f"worst is the number of cases to list, such as 20, but is {worst!r}.")
    if cases is not None and (cases.suffix.lower() != ".csv" or cases == output):
        raise ValueError(f"cases must name a .csv file other than output, but is {cases.name}.")
    if cases is not None and cases.name == "cases.csv" and _lists_splits(cases):
        raise ValueError(f"{cases} holds a run's splits. Choose another file with cases=.")
    if cases is None and worst and output is not None:
        cases = output.with_name(f"{output.stem}-cases.csv")
    return Outputs(output, plot, worst, cases)


def _lists_splits(path: Path) -> bool:
    return path.is_file() and b"split" in path.read_bytes().partition(b"\n")[0]
