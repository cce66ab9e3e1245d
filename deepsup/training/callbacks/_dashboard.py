"""TensorBoard's Custom Scalars tab: all heads on one chart."""

from typing import Any

from .._logging import tensorboards
from .._packages import is_a

# Patterns of tags, since the heads are not known before they come.
_CHARTS = {
    "Heads": {
        "training loss": "^head_loss/train/",
        "validation loss": "^head_loss/val/",
        "weight": "^head_weight/",
    },
    "Run": {
        "total loss": "^(train|val)/loss$",
        "validation scores": "^val/(?!loss)",
        "learning rate": "^lr-[^-]*$",  # LearningRateMonitor's, without its momentum
    },
}
_GRADIENT_CHARTS = {"gradient norm": "^grad_head/", "cosine with the main head's gradient": "^grad_cosine/"}


def lay_out_charts(trainer: Any) -> None:
    """TensorBoard shows a run's latest layout, so one that the user adds in a later hook replaces this."""
    has_gradients = any(is_a(callback, "GradientLoggerMixin") for callback in trainer.callbacks)
    charts = _CHARTS | {"Heads": _CHARTS["Heads"] | (_GRADIENT_CHARTS if has_gradients else {})}
    layout = {tab: {title: ["Multiline", [tags]] for title, tags in each.items()} for tab, each in charts.items()}
    for writer in tensorboards(trainer):
        writer.add_custom_scalars(layout)
