"""The pretend device catches what a GPU would."""

import pytest
import torch
import torch.nn.functional as F

from deepsup import rescale
from deepsup.losses import ExternalLoss
from tests.devices.pretend import DEVICE, PretendDevice, StepSyncs, strategy
from tests.toys import Pyramid, loader, regressor, trainer


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


MIXED = {
    "sum": lambda: ones(2) + torch.ones(2),
    "stack of scalars": lambda: torch.stack([ones(), torch.ones(())]),
    "product": lambda: ones(2, 2) @ torch.ones(2, 2),
    "into a host scalar": lambda: torch.ones(()).add_(ones()),
    "index into the host": lambda: torch.ones(2)[ones(1).long()],
    "class weights": lambda: F.cross_entropy(ones(1, 2), ones(1).long(), torch.ones(2)),
    "layer left behind": lambda: torch.nn.Conv1d(1, 1, 1)(ones(1, 1, 1)),
}


@pytest.mark.parametrize("name", MIXED)
@pytest.mark.parametrize("inference", [False, True])
def test_mixed_devices_are_refused(name, inference):
    with PretendDevice(), torch.inference_mode(inference), pytest.raises(RuntimeError, match="on the same device"):
        MIXED[name]()


WAITS = {
    "item": (lambda: ones().item(), 1),
    "if": (lambda: bool(ones() > 0), 1),
    "list": (lambda: ones(2).tolist(), 1),
    "boolean index": (lambda: ones(2)[ones(2) > 0], 1),
    "list as index": (lambda: ones(2)[[0, 1]], 1),
    "nonzero": (lambda: ones(2).nonzero(), 1),
    "unique": (lambda: ones(2).unique(), 1),
    "fill by a tensor": (lambda: ones(2).masked_fill(ones(2) > 0, ones()), 1),
    "constant": (lambda: ones().new_tensor([1, 2]), 1),
    "copy that blocks": (lambda: torch.ones(2).to(DEVICE), 1),
    "copy that doesn't": (lambda: torch.ones(2).to(DEVICE, non_blocking=True), 0),
    "host scalar": (lambda: ones(2) * torch.tensor(2.0), 0),
    "integer index": (lambda: ones(2)[ones(2).long()], 0),
    "where": (lambda: torch.where(ones(2) > 0, 1.0, 0.0), 0),
}


@pytest.mark.parametrize("name", WAITS)
@pytest.mark.parametrize("inference", [False, True])
def test_syncs_are_counted(name, inference):
    work, waits = WAITS[name]
    with PretendDevice() as device, torch.inference_mode(inference):
        work()
    assert device.syncs.total() == waits


def test_a_sync_is_put_down_to_its_line():
    with PretendDevice() as device:
        rescale(ones(4), (2,))
        ExternalLoss(lambda head, target: 0.0)(ones(2))
    assert {(sync.cause, sync.file) for sync in device.syncs} == {
        ("copy to the host", "losses/_external.py"),
        ("copy from the host", "losses/_external.py"),
    }
    assert len({sync.line for sync in device.syncs}) == 2


def test_a_sync_is_put_down_to_its_step():
    class Looking(Pyramid):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x * (x.max().item() if self.calls == 3 else 1))

    with PretendDevice() as device:
        run = trainer(accelerator="auto", strategy=strategy(), callbacks=[StepSyncs()], log_every_n_steps=50)
        run.fit(regressor(Looking), loader())
    assert [step.total() for step in device.steps] == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("name", "message"), [("float64", "float64"), ("uneven pool", "divisible"), ("3D pool", "not currently")]
)
def test_only_as_mps_it_refuses_what_mps_does(name, message):
    work = {
        "float64": lambda: ones(2).double(),
        "uneven pool": lambda: F.interpolate(ones(1, 1, 5), 2, mode="area"),
        "3D pool": lambda: F.interpolate(ones(1, 1, 4, 4, 4), 2, mode="area"),
    }[name]
    with PretendDevice():
        assert work().is_cuda
    with PretendDevice(mps=True):
        assert F.interpolate(ones(1, 1, 4, 4), 2, mode="area").is_mps
        with pytest.raises((TypeError, RuntimeError), match=message):
            work()
