"""HED with its balanced loss, and that loss's gradient, computed in NumPy."""

import numpy as np
import pytorch_lightning as pl

from deepsup import DeepSupervisionLoss, DeepSupervisionModule
from deepsup.losses import ExternalLoss
from deepsup.recipes.edges import HED, EdgeData


def balanced_bce(logits: np.ndarray, edges: np.ndarray) -> tuple[float, np.ndarray]:
    """In each image, edges weigh the share of background, and background the share of edges."""
    share = edges.mean(axis=(1, 2, 3), keepdims=True)
    weight = np.where(edges, 1 - share, share) / logits.size
    softplus = np.logaddexp(0, logits)
    probability = np.exp(logits - softplus)
    return (weight * (softplus - logits * edges)).sum(), weight * (probability - edges)


criterion = DeepSupervisionLoss(ExternalLoss(balanced_bce), target="edges", rescale="max", main="fuse")

if __name__ == "__main__":
    module = DeepSupervisionModule(criterion, HED("small", pretrained=False))
    trainer = pl.Trainer(max_epochs=2, log_every_n_steps=4)
    trainer.fit(module, EdgeData(size=32, scenes=64, batch_size=8))
