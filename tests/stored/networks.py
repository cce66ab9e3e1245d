"""A user's own code, to which the stored files refer by these names.

It imports nothing of deepsup, so that it can't help a pickle to open.
"""

import torch
from torch import nn
from torch.nn import functional


class PatchNet(nn.Module):
    """Three classes, for each pixel or for the image, by way of a channels-last map and of tokens."""

    def __init__(self, dense):
        super().__init__()
        self.dense = dense
        self.embed = nn.Conv2d(3, 6, 4, stride=4)
        self.on_map = nn.Linear(6, 6)
        self.on_tokens = nn.Linear(6, 6)
        self.classify = nn.Linear(6, 3)

    def forward(self, image):
        features = self.on_map(self.embed(image).movedim(1, -1)).tanh()
        patches = features.flatten(1, 2)
        tokens = self.on_tokens(torch.cat([patches.mean(1, keepdim=True), patches], 1)).tanh()
        logits = self.classify(tokens)
        if not self.dense:
            return logits[:, 0]
        return functional.interpolate(logits[:, 1:].unflatten(1, features.shape[1:3]).movedim(-1, 1), scale_factor=4)


class Uncertainty(nn.Module):
    """For ``combine=``."""

    def __init__(self, count):
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(count))

    def forward(self, losses):
        return (losses / self.log_variance.exp() + self.log_variance).sum()


def larger_box(outputs, targets):
    """For ``target=``."""
    return targets["areas"].argmax(1)


def finest_head(outputs, targets):
    """For a ``target=`` that teaches."""
    return outputs[-1]


def not_void(outputs, targets):
    """For ``mask=``."""
    return targets["labels"].unsqueeze(1) != 255


def later_is_heavier(heads):
    """For ``weights=``."""
    return [0.8**index for index in reversed(range(len(heads)))]


def averaged(target, size):
    """For ``rescale=``."""
    return functional.adaptive_avg_pool2d(target, size)


def squared_error(head, target):
    """For ``ExternalLoss``."""
    return ((head - target) ** 2).mean(), 2 * (head - target) / head.size


def pointwise(in_channels, out_channels):
    """For ``head=``."""
    return nn.Conv2d(in_channels, out_channels, 1)


def ct_window(case):
    """For ``data.transform``."""
    return case | {"image": case["image"].clamp(0, 500) / 500}
