"""Other people's training loops, against one sample at a time in one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from deepsup import DeepSupervisionLoss, SampleGradients, head_gradients
from deepsup.losses import DiceCE
from tests.gradients.test_head_gradients import assert_same, by_hand
from tests.gradients.test_sample_gradients import clipped, grad_of, labelled, one_at_a_time
from tests.ranks import on_ranks
from tests.toys import Pyramid, gradient_of, pixels, weights_of


def seeded():
    torch.manual_seed(1)
    return Pyramid(), DeepSupervisionLoss(nn.MSELoss(), rescale="area")


def reference(steps, max_norm=1.0, count=8):
    (model, criterion), (x, y) = seeded(), pixels(count)
    for _ in range(steps):
        step = clipped(one_at_a_time(model, criterion, x, y), max_norm)
        nn.utils.vector_to_parameters(weights_of(model) - 0.1 * step, model.parameters())
    return weights_of(model)


DDP_OPTIONS = [{}, {"static_graph": True}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}]


def on_each_rank():
    rank, results = dist.get_rank(), {}
    x, y = (tensor[rank::2] for tensor in pixels(8))
    for options in DDP_OPTIONS:
        model, criterion = seeded()
        wrapped, optimizer, probes = (
            DistributedDataParallel(model, **options),
            torch.optim.SGD(model.parameters(), 0.1),
            [],
        )
        for _ in range(3):
            optimizer.zero_grad()
            with SampleGradients(wrapped, criterion, max_norm=1.0) as samples:
                outputs = wrapped(x)
                probes.append(head_gradients(criterion, outputs, y, wrapped.parameters()))
                samples.backward(criterion(outputs, y))
            optimizer.step()
        results[str(options)] = weights_of(model), probes[0]
    for name, loss in uneven_losses().items():
        (model, _), criterion, part = seeded(), DeepSupervisionLoss(loss), [slice(0, 2), slice(2, 6)][rank]
        labels, wrapped = labelled(9), DistributedDataParallel(model)
        with SampleGradients(wrapped, criterion, norms=True, mean_over="batch") as samples:
            samples.backward(criterion(wrapped(pixels(6)[0][part]), labels[part]))
        results[name] = grad_of(model)
    return results


def uneven_losses():
    return {
        "torch": nn.CrossEntropyLoss(torch.tensor([1.0, 9]), ignore_index=9),
        "sum": nn.CrossEntropyLoss(ignore_index=9, reduction="sum"),
        "ours": DiceCE(ignore_index=9),
    }


def test_a_plain_loop_under_ddp_equals_one_process():
    weights, probes = reference(3), by_hand(seeded()[0], *pixels(8), [1, 1, 1])
    for results in on_ranks(2, on_each_rank):
        for options in DDP_OPTIONS:
            assert_close(results[str(options)][0], weights, atol=1e-5, rtol=0)
            assert_same(results[str(options)][1], probes)
        for name, loss in uneven_losses().items():
            model, _ = seeded()
            whole = DeepSupervisionLoss(loss)(model(pixels(6)[0]), labelled(9))
            assert_close(results[name], gradient_of(whole, model.parameters()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "32-true"),
        ("cpu", "bf16-mixed"),
        ("cpu", "scaler"),
        pytest.param("cuda", "16-mixed", marks=pytest.mark.gpu),
    ],
)
def test_fabric(device, precision):
    from lightning_fabric import Fabric
    from lightning_fabric.plugins import MixedPrecision

    scaling = {"plugins": MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=256))}
    fabric = Fabric(
        accelerator=device, devices=1, **scaling if precision in ("scaler", "16-mixed") else {"precision": precision}
    )
    (model, criterion), (x, y) = seeded(), pixels(8)
    expected = by_hand(model, x, y, [1, 1, 1])
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    x, y, tolerance = *fabric.to_device((x, y)), 1e-5 if precision == "32-true" else 2e-2
    assert_same(head_gradients(criterion, wrapped(x), y, wrapped.parameters()), expected, rel=tolerance, abs=tolerance)
    for _ in range(2):
        optimizer.zero_grad()
        with SampleGradients(wrapped, criterion, max_norm=1.0) as samples:
            samples.backward(criterion(wrapped(x), y), fabric.backward)
        optimizer.step()
    assert_close(weights_of(model).cpu(), reference(2), atol=tolerance / 10, rtol=0)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_hugging_faces_trainer(tmp_path, accumulate):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    (model, criterion), probes = seeded(), []
    expected = by_hand(model, *pixels(8), [1, 1, 1])

    class Clipping(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(inputs["x"])
            probes.append(head_gradients(criterion, outputs, inputs["y"], model.parameters()))
            return criterion(outputs, inputs["y"])

        def training_step(self, model, *args, **kwargs):
            with SampleGradients(model, criterion, max_norm=1.0):
                return super().training_step(model, *args, **kwargs)

    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=2,
        per_device_train_batch_size=8 // accumulate,
        gradient_accumulation_steps=accumulate,
        learning_rate=0.1,
        optim="sgd",
        lr_scheduler_type="constant",
        max_grad_norm=0,
        remove_unused_columns=False,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    Clipping(model, arguments, train_dataset=[{"x": x, "y": y} for x, y in zip(*pixels(8), strict=True)]).train()
    assert_close(weights_of(model), reference(2), atol=1e-5, rtol=0)
    if accumulate == 1:
        assert_same(probes[0], expected)
