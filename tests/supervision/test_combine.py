import pytest
import torch
from torch import nn
from torch.testing import assert_close

from deepsup import DeepSupervisionLoss, SupervisionError
from tests.toys import loader, regressor, trainer

scalarization = pytest.importorskip("torchjd.scalarization")


def heads(**values):
    return {name: torch.tensor([float(value)], requires_grad=True) for name, value in values.items()}


def test_slots_are_fixed_and_derivatives_are_the_weights():
    uncertainty = scalarization.UW(3)
    uncertainty.log_var.data = torch.tensor([1.0, 2.0, 4.0]).log()
    criterion = DeepSupervisionLoss(lambda head, _: head.sum(), weights={"b": 3}, combine=uncertainty)
    result = criterion.breakdown(heads(a=1, b=2, c=3))
    assert_close(result.total, uncertainty(torch.tensor([1.0, 6, 3])))
    assert result.weights == pytest.approx({"a": 1 / 2, "b": 3 / 4, "c": 1 / 8})
    assert criterion.breakdown(heads(c=3, b=2)).weights == pytest.approx({"c": 1 / 8, "b": 3 / 4})
    with pytest.raises(SupervisionError, match="there is also 'd'"):
        criterion(heads(b=1, d=1))
    with torch.no_grad():
        assert criterion(heads(a=1, b=2, c=3)) == 10


def test_a_wrong_size_says_the_right_one():
    with pytest.raises(SupervisionError, match="Build it for 2 values"):
        DeepSupervisionLoss(lambda head, _: head.sum(), combine=scalarization.UW(3))(heads(a=1, b=2))


def test_its_parameters_learn_without_decay():
    module = regressor(combine=scalarization.UW(3), optimizer=torch.optim.AdamW)
    run = trainer()
    run.fit(module, loader())
    assert module.criterion.combine.log_var.all()
    assert [group["weight_decay"] for group in run.optimizers[0].param_groups] == [0.01, 0]
    assert run.logger.curves["head_weight/1"][0] == 0.25 != run.logger.curves["head_weight/1"][3]


def test_dwa_steps_each_epoch_and_validation_does_not_move_it():
    curves = []
    for loaders in ([loader()], [loader(), loader(8)]):
        run = trainer(max_epochs=3)
        run.fit(regressor(combine=scalarization.DWA(0.1), weights=[1, 1, 0]), *loaders)
        curves.append(run.logger.curves["head_weight/0"])
    assert curves[0] == curves[1]
    assert [curves[0][step] == 1 for step in (0, 7, 8, 11)] == [True, True, False, False]


def test_parameters_that_no_optimizer_has_get_a_warning():
    module = regressor(combine=nn.Linear(3, 1))
    module.configure_optimizers = lambda: torch.optim.SGD(module.model.parameters())
    with pytest.warns(UserWarning, match="'combine.weight'.*no optimizer"):
        trainer().fit(module, loader())
