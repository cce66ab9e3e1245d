import gc
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from deepsup import DeepSupervisionModule, GradientLogger, PerSampleBackward, SideOutputImages
from tests.toys import Pyramid, gradient_of, loader, pixels, regressor, trainer, weights_of


def expected_curves(at=None, count=8):
    """By hand, on the whole batch."""
    module, (x, y), kept = regressor(), pixels(count), []
    module.model.stem.register_forward_hook(lambda *call: kept.append(call[2]))
    result = module.criterion.breakdown(module(x), y)
    inputs = kept if at else list(module.parameters())
    heads = {name: gradient_of(loss * result.weights[name], inputs) for name, loss in result.losses.items()}
    expected = {"grad/norm": gradient_of(result.total, module.parameters()).norm()}
    for name, part in module.model.named_children():
        expected[f"grad_module/model.{name}"] = gradient_of(result.total, part.parameters()).norm()
    for name, gradient in heads.items():
        expected[f"grad_head/{name}"] = gradient.norm()
        expected[f"grad_cosine/{name}"] = F.cosine_similarity(gradient, heads["0"], 0)
    return {tag: value.item() for tag, value in expected.items()}


def first_step(run):
    return {tag: curve[0] for tag, curve in run.logger.curves.items() if tag.startswith("grad") and "sample" not in tag}


@pytest.mark.parametrize("at", [None, "stem"])
@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("others", [list, lambda: [PerSampleBackward(norms=True)]])
def test_values_are_those_of_the_whole_unclipped_batch(at, accumulate, others):
    callbacks = [GradientLogger(1, at=at), *others()]
    run = trainer(callbacks=callbacks, accumulate_grad_batches=accumulate, gradient_clip_val=1e-3)
    run.fit(regressor(), loader(8, 8 // accumulate))
    assert first_step(run) == pytest.approx(expected_curves(at), abs=1e-6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fused", [False, True])
def test_norms_are_unscaled(device, fused):
    precision = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=1024))
    run = trainer(callbacks=[GradientLogger(1)], plugins=[precision], accelerator=device, devices=1)
    run.fit(regressor(optimizer=partial(torch.optim.Adam, fused=fused)), loader(8, 8))
    assert first_step(run) == pytest.approx(expected_curves(), rel=2e-2, abs=2e-3)


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 0.01 * torch.randn_like(gradient)


@pytest.mark.filterwarnings("ignore:The gradient of module 'model.down' has stayed zero")
def test_it_only_watches_even_random_backwards_and_recomputed_batch_norm():
    class Touchy(Pyramid):
        def forward(self, x):
            features = NoisyGradient.apply(checkpoint(self.stem, x, use_reentrant=False))
            return [head(features) for head in self.heads]

    states = []
    for callbacks in ([], [GradientLogger(1)]):
        module = regressor(partial(Touchy, nn.BatchNorm2d), main=0)
        trainer(callbacks=callbacks).fit(module, loader())
        states.append(module.state_dict())
    assert_close(*states, rtol=0, atol=0)


class Reversible(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach().requires_grad_(), layer
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.layer(ctx.x).backward(gradient)
        return ctx.x.grad, None


@pytest.mark.parametrize("callback", [partial(GradientLogger, 1), partial(PerSampleBackward, norms=True)])
def test_a_backward_inside_a_backward_is_refused(callback):
    class Hiding(Pyramid):
        def forward(self, x):
            return self.heads[0](Reversible.apply(self.stem(x), self.down[0]))

    with pytest.raises(RuntimeError, match=r"can't see 'model\.down"):
        trainer(callbacks=[callback()]).fit(regressor(Hiding), loader(4))


def test_an_expanded_buffer_and_a_discarded_call_change_nothing():
    class Curious(DeepSupervisionModule):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            return super().training_step(batch, batch_idx)

    module, run = regressor(module_class=Curious), trainer(callbacks=[GradientLogger(1)])
    module.register_buffer("grid", torch.arange(4.0).expand(4, 4))
    run.fit(module, loader(8, 8))
    assert first_step(run) == pytest.approx(expected_curves(), abs=1e-6)


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_other_steps_cost_no_backward():
    module, passes = regressor(), []
    module.model.stem.register_full_backward_pre_hook(lambda *_: passes.append(module.global_step))
    run = trainer(callbacks=[GradientLogger(3)])
    run.fit(module, loader())
    assert passes == [0, 1, 2, 2, 2, 2, 3]
    assert list(run.logger.curves["grad/norm"]) == [2]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.filterwarnings("ignore:.*exact but slow")
def test_a_compiled_model_first_probed_at_step_5(whole):
    plain, module = regressor(), regressor()
    expected, run = (trainer(callbacks=[GradientLogger(5), PerSampleBackward(norms=True)]) for _ in range(2))
    expected.fit(plain, loader(20))
    if not whole:
        module.model.compile(backend="aot_eager")
    run.fit(torch.compile(module, backend="aot_eager") if whole else module, loader(20), loader(4))
    for tag in ("grad_head/1", "grad_module/model.stem", "grad_sample/max"):
        assert run.logger.curves[tag][4] == pytest.approx(expected.logger.curves[tag][4], rel=1e-4)
    assert_close(weights_of(module), weights_of(plain))


def test_one_warning_names_what_stays_zero():
    class Dead(Pyramid):
        def forward(self, x):
            fine, middle, coarse = super().forward(x)
            return [fine, middle * 0, coarse * 0]

    with pytest.warns(UserWarning, match="stayed zero") as caught:
        trainer(callbacks=[GradientLogger(1)], max_epochs=2).fit(regressor(Dead), loader())
    (message,) = (str(warning.message) for warning in caught if "stayed zero" in str(warning.message))
    assert "head '1', head '2', module 'model.down' has stayed zero" in message


def test_one_warning_names_what_is_not_finite():
    module = regressor()
    module.model.heads[2].bias.register_hook(lambda gradient: gradient / 0)
    with pytest.warns(UserWarning, match="head '2', module 'model.heads' is not finite"):
        trainer(callbacks=[GradientLogger(1)]).fit(module, loader(4))


def test_a_wrong_submodule_lists_the_nearest():
    with pytest.raises(ValueError, match=r"nearest are 'model\.stem'"):
        trainer(callbacks=[GradientLogger(at="model.stm")]).fit(regressor(), loader())


def test_no_tensor_outlives_its_step_with_every_callback_on(tmp_path):
    class Census(pl.Callback):
        counts = ()

        def on_train_epoch_end(self, *_):
            gc.collect()
            self.counts += (sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects()),)

    census, logger = Census(), pl.loggers.TensorBoardLogger(tmp_path)
    callbacks = [GradientLogger(2), PerSampleBackward(max_norm=1), SideOutputImages(), census]
    trainer(callbacks=callbacks, max_epochs=3, logger=logger).fit(regressor(), loader(32), loader(4))
    assert census.counts[1] == census.counts[2]


@pytest.mark.gpu
def test_cuda_trains_like_the_cpu_and_never_waits_for_the_device():
    on_cpu, on_cuda = regressor(), regressor()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for module, accelerator in ((on_cpu, "cpu"), (on_cuda, "cuda")):
            callbacks = [GradientLogger(2), PerSampleBackward(max_norm=1)]
            trainer(callbacks=callbacks, accelerator=accelerator, devices=1).fit(module, loader())
    assert_close(weights_of(on_cuda), weights_of(on_cpu), atol=1e-4, rtol=0)
    x, y = (tensor.cuda() for tensor in pixels())
    outputs = on_cuda.cuda()(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        on_cuda.criterion(outputs, y)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_call_whose_graph_is_spent_is_passed_over():
    class Adversarial(DeepSupervisionModule):
        def training_step(self, batch, batch_idx):
            x = batch[0].clone().requires_grad_()
            (direction,) = torch.autograd.grad(self.criterion(self(x), batch[1]), x)
            return self.criterion(self(batch[0] + 0.1 * direction.sign()), batch[1])

    fitting = trainer(callbacks=[GradientLogger(1)], max_steps=1)
    fitting.fit(regressor(lambda: nn.Conv2d(1, 2, 1), module_class=Adversarial), loader())
    assert fitting.logger.curves["grad_head/main"][0] == pytest.approx(fitting.logger.curves["grad/norm"][0])


def test_parameters_in_no_optimizer_are_left_out():
    class Probing(DeepSupervisionModule):
        def configure_optimizers(self):
            return torch.optim.SGD(self.model.heads.parameters(), lr=0)

    fitting, module = trainer(callbacks=[GradientLogger(1)], max_epochs=3), regressor(module_class=Probing)
    fitting.fit(module, loader(batch_size=16))
    x, y = next(iter(loader(batch_size=16)))
    expected = gradient_of(module.criterion(module(x), y), module.model.heads.parameters()).norm().item()
    assert list(fitting.logger.curves["grad/norm"].values()) == pytest.approx([expected] * 3)
