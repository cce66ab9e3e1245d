"""The private parts of torch and Lightning that deepsup uses. If one of these fails, an upgrade has changed it."""

import json
import signal
import subprocess
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning_fabric import Fabric
from pytorch_lightning.strategies import ModelParallelStrategy
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torchmetrics import MeanAbsoluteError

from deepsup import _lightning_private as of_lightning
from deepsup import _torch_private as of_torch
from deepsup._autograd_nodes import nodes_below
from tests.ranks import on_ranks
from tests.toys import loader, regressor, trainer

ROOT = Path(__file__).parents[1]


def test_few_underscore_members_of_other_objects_are_used():
    pytest.importorskip("ruff")
    command = ["ruff", "check", "deepsup", "--isolated", "--select=SLF001", "--ignore-noqa", "--output-format=json"]
    uses = json.loads(subprocess.run([sys.executable, "-m", *command], cwd=ROOT, capture_output=True).stdout)
    elsewhere = [use for use in uses if not use["filename"].endswith("_private.py")]  # those two are tried below
    assert 0 < len(elsewhere) < 30


def test_tensors():
    x = torch.zeros(2, requires_grad=True)
    assert (of_torch.is_view(x[:1]), of_torch.is_view(x + 1)) == (True, False)
    assert of_torch.version_of((x + 1).add_(1)) == 1
    assert of_torch.local_shard(x) is x
    assert not of_torch.has_gradient_hook(x)
    with x.register_hook(print):
        assert of_torch.has_gradient_hook(x)
    assert of_torch.shape_at(get_gradient_edge(x[None])) == (1, 2)
    assert of_torch.outputs_of(x.half().split(1)[0].grad_fn) == [((1,), torch.float16, x.device)] * 2
    assert of_torch.saved_by(x.max(-1)[0].grad_fn, "dim") == -1
    with torch.autograd.graph.save_on_cpu():
        assert of_torch.has_packed_tensors(x.exp().grad_fn)
    assert not of_torch.has_packed_tensors((x + 1).grad_fn)
    assert (of_torch.takes_float16(x.half().grad_fn), of_torch.takes_float16((x + 1).grad_fn)) == (True, False)
    with pytest.raises(RuntimeError, match="said"):
        of_torch.assert_on_device(torch.tensor(False), "said")
    assert "assert" in str(of_torch.metadata_assertion())


def test_where_code_runs():
    seen = []

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(of_torch.in_function_forward())
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            of_torch.after_backward(lambda: seen.append("after"))
            seen.append((of_torch.running_backward() is not None, of_torch.is_batched_gradient(gradient)))
            return gradient

    x = torch.zeros(2, requires_grad=True)
    y = Spy.apply(x)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    torch.func.grad(lambda x: seen.append(of_torch.in_func_transform()) or x.sum())(x)
    assert seen == [True, (True, True), "after", True]
    assert of_torch.function_of(y.grad_fn) is Spy
    assert not any([of_torch.in_function_forward(), of_torch.in_func_transform(), of_torch.running_backward()])


def test_modules_and_optimizers():
    layer = nn.Conv1d(1, 1, 4)
    remove = of_torch.add_forward_hook(layer, "ours", lambda *_: "hooked")
    assert (layer(torch.zeros(1, 1, 4)), of_torch.calls_forward_alone(layer)) == ("hooked", False)
    remove()
    assert of_torch.calls_forward_alone(layer)
    assert not of_torch.hooks_its_parameters(layer)
    layer.register_backward_hook(print)
    assert of_torch.hooks_its_parameters(layer)
    assert [of_torch.unscales_itself(torch.optim.Adam(layer.parameters(), fused=on)) for on in (True, False)] == [
        True,
        False,
    ]
    of_torch.allow_second_backward()
    assert torch._functorch.config.donated_buffer is False


def in_a_process_group():
    ddp = nn.parallel.DistributedDataParallel(nn.Linear(1, 1), static_graph=True)
    output = ddp(torch.ones(1))
    with of_torch.hidden_from_ddp(nodes_below(output.grad_fn)):
        inside = ddp._static_graph_delay_allreduce_enqueued
    timeout = of_torch.timeout_of(dist.new_group(timeout=timedelta(hours=2)))
    return inside, ddp._static_graph_delay_allreduce_enqueued, timeout


def test_distributed():
    assert on_ranks(1, in_a_process_group) == [(True, False, timedelta(hours=2))]


def test_a_running_trainer(tmp_path):
    module, data, seen = regressor(), loader(), {}
    assert of_lightning.trainer_of(module) is None

    def look():
        seen["loaders"], seen["step"] = of_lightning.running_loaders(run), of_lightning.logged_step(run)
        seen["batch"] = of_lightning.as_the_loop_would(module, 1, 0)

    module.on_validation_epoch_end, module.on_before_batch_transfer = (
        look,
        lambda batch, _: "hooked" if batch == 1 else batch,
    )
    saver = pl.callbacks.ModelCheckpoint(tmp_path)
    run = trainer(callbacks=[saver], enable_checkpointing=True)
    run.fit(module, data, {"named": data})
    assert seen == {"loaders": [data], "step": max(run.logger.curves["val/loss"]), "batch": "hooked"}
    assert (of_lightning.trainer_of(module), of_lightning.last_saved_step(saver)) == (run, 4)


def test_fabrics_guard():
    fabric = Fabric(accelerator="cpu", precision="bf16-mixed")
    model = fabric.setup(nn.Linear(1, 1))
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):
        model(torch.ones(1)).backward()
    with of_lightning.allowed_by_fabric():
        model(torch.ones(1)).backward()


def test_the_trainers_set_up():
    two = partial(trainer, devices=2)
    assert [of_lightning.syncs_batch_norm(two(strategy="ddp", sync_batchnorm=on)) for on in (True, False)] == [
        True,
        False,
    ]
    sharded = two(strategy=ModelParallelStrategy(tensor_parallel_size=1))
    of_lightning.shard_over_all_devices(sharded)
    assert sharded.strategy._data_parallel_size == 2
    assert of_lightning.config_of_lightning_cli("pytorch_lightning") is None
    assert of_lightning.reductions_of(MeanAbsoluteError())["total"](torch.tensor([1, 2])) == 3


def test_a_trainer_that_is_left_to_the_command(tmp_path, monkeypatch):
    class Looking(pl.Callback):
        def on_train_start(self, trainer, pl_module):
            self.handler = signal.getsignal(signal.SIGTERM)

    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "1", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("no checkpoint")
    fit = trainer(default_root_dir=tmp_path, callbacks=[looking := Looking()])
    of_lightning.leave_to_the_command(fit)
    fit.fit(regressor(), loader())
    assert looking.handler == signal.getsignal(signal.SIGTERM)
    assert of_lightning.cluster_of(fit).requeue_signal == signal.SIGUSR1


def test_a_backward_tells_whether_it_keeps_the_graph():
    seen, y = [], torch.ones((), requires_grad=True) + 1
    y.register_hook(lambda _: seen.append(of_torch.keeps_graph()))
    y.backward(retain_graph=True)
    y.backward()
    assert seen == [True, False]
