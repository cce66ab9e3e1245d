"""The benchmark's precision-recall curve, in TensorBoard's "PR Curves" tab."""

import numpy as np
from pytorch_lightning import Trainer
from pytorch_lightning.loggers import TensorBoardLogger

from deepsup.recipes.edges._metric import BoundaryF, totals_of
from deepsup.recipes.edges._scores import precision_recall


def draw_curve(trainer: Trainer, tag: str, metric: BoundaryF) -> None:
    """Every rank calls this, since the counts are summed over all of them."""
    # TensorBoard spreads the points over thresholds 0 to 1, both included, and hides an empty last one.
    counts = totals_of(metric)
    counts = np.concatenate([counts[:1], counts, np.zeros_like(counts[:1])])
    found, marked, right, predicted = counts.T
    precision, recall = precision_recall(counts)
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.experiment.add_pr_curve_raw(
                tag,
                true_positive_counts=right,
                false_positive_counts=predicted - right,
                true_negative_counts=np.zeros_like(right),  # the benchmark has no use for them
                false_negative_counts=marked - found,
                precision=precision,
                recall=recall,
                global_step=trainer.global_step,
                num_thresholds=len(counts),
            )
