"""Of three real ranks, two train together and the third by itself. Each group equals one process on its data."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from deepsup import GradientLogger, PerSampleBackward, SupervisionError, over_ranks
from deepsup.losses import DiceCE
from deepsup.supervision._ranks import world_size
from tests.ranks import on_ranks
from tests.toys import pixels, regressor, trainer, weights_of

OWN = [slice(0, 3), slice(3, 4), slice(4, 6)]
OF_GROUP = [slice(0, 4), slice(0, 4), slice(4, 6)]


def samples(share):
    """Later ones have fewer labels."""
    images, values = pixels(6)
    labels = values.argmax(1)
    for index, each in enumerate(labels):
        each[:index] = 255
    return images[share], labels[share]


def segmenter(**options):
    return regressor(loss=DiceCE(ignore_index=255, **options), rescale="auto")


def fit(share, per_sample, **options):
    module = segmenter(batch_dice=not per_sample)
    callbacks = [GradientLogger(1), PerSampleBackward(max_norm=1.0)] if per_sample else []
    run = trainer(max_epochs=2, callbacks=callbacks, use_distributed_sampler=False, **options)
    run.fit(module, DataLoader(TensorDataset(*samples(share)), batch_size=6))
    return weights_of(module), {
        tag: curve for tag, curve in run.logger.curves.items() if "grad" in tag and "sample" not in tag
    }


def step(share, group=None):
    module, (images, labels) = segmenter(batch_dice=True), samples(share)
    model = module.model if group is None else DistributedDataParallel(module.model, process_group=group)
    with nullcontext() if group is None else over_ranks(group):
        (loss := module.criterion(model(images), labels)).backward()
    return loss.detach(), [parameter.grad for parameter in module.parameters()]


def in_groups():
    group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2]])
    share = OWN[dist.get_rank()]
    fits = [fit(share, per_sample, strategy=DDPStrategy(process_group=group)) for per_sample in (False, True)]
    steps = [step(share, group)]
    if dist.get_rank() < 2:  # the third rank is not waited for
        with mock.patch.object(dist, "get_backend", return_value="nccl"):
            steps.append(step(share, group))
    return {"fits": fits, "steps": steps, "ranks afterwards": world_size()}


@pytest.fixture(scope="module")
def ranks():
    return on_ranks(3, in_groups)


@pytest.mark.parametrize("per_sample", [False, True])
def test_the_module_takes_the_strategys_group(ranks, per_sample):
    for rank, share in zip(ranks, OF_GROUP, strict=True):
        assert_close(rank["fits"][per_sample][0], fit(share, per_sample)[0])
        assert rank["ranks afterwards"] == 3


def test_head_gradients_are_the_groups(ranks):
    expected = fit(OF_GROUP[0], per_sample=True)[1]
    assert any(tag.endswith("/2") for tag in expected)
    assert_close(ranks[0]["fits"][True][1], expected, rtol=1e-4, atol=1e-6)


def test_a_plain_loop_states_its_group_with_or_without_gloo(ranks):
    for rank, share in zip(ranks, OF_GROUP, strict=True):
        for result in rank["steps"]:
            assert_close(result, step(share))


@pytest.mark.parametrize("group", [None, [0, 1], dist.GroupMember.NON_GROUP_MEMBER])
def test_what_is_no_group_of_this_rank_is_refused(group):
    with pytest.raises(SupervisionError, match="process group that this rank belongs to"), over_ranks(group):
        pass
