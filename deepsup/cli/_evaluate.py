"""``deepsup-evaluate``."""

from collections.abc import Sized

from omegaconf import DictConfig

from ..supervision._errors import listing
from ..supervision._patterns import as_patterns
from ..training._keeper import KeeperMixin
from ..training._module import score_heads
from . import _command
from ._build import build_data, check_facts
from ._report import number, qualify_scores, say, show_table
from ._restore import restore
from ._trainer import build_trainer, has_loader


def main() -> None:
    _command.run(evaluate, "evaluate")


def evaluate(composed: DictConfig) -> None:
    module, config, facts = restore(composed)
    data = build_data(config)
    check_facts(data, facts)
    split = composed.split or ("test" if has_loader(data, "test") else "val")
    if split not in ("val", "test") or not has_loader(data, split):
        splits = [name for name in ("val", "test") if has_loader(data, name)]
        raise ValueError(f"{type(data).__name__} has no split {split!r}. It has: {listing(splits)}.")
    score_heads(module, as_patterns(composed.heads, "heads"))
    module.criterion.side_weight = 1.0  # the table shows unweighted losses, of heads that were switched off too
    trainer = build_trainer(composed, module)
    results = (trainer.test if split == "test" else trainer.validate)(module, datamodule=data, verbose=False)
    if not trainer.is_global_zero:
        return
    if not any(results):
        raise ValueError(f"The {split} split is empty. Check data.root, or choose the other split.")
    for table in next(c for c in trainer.callbacks if isinstance(c, KeeperMixin)).evaluation.by_head:
        if not table:
            raise ValueError(f"heads={composed.heads} matches no head that the network returns in eval mode.")
        columns = list(dict.fromkeys(name for scores in table.values() for name in scores))
        rows = ([head, *(number(scores.get(name)) for name in columns)] for head, scores in table.items())
        show_table(["head", *columns], rows)
    loaders = trainer.test_dataloaders if split == "test" else trainer.val_dataloaders
    dataset = getattr(loaders, "dataset", None)
    say(
        f"The {split} split has {len(dataset):,} samples."
        if isinstance(dataset, Sized)
        else f"That is the {split} split."
    )
    qualify_scores(data)
