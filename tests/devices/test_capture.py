"""While a CUDA graph is captured, here by a mock, a read of the device would abort the capture."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from deepsup import SupervisionError
from deepsup.losses import BalancedBCE, DiceBCE, DiceCE
from tests.devices.pretend import DEVICE, PretendDevice


@pytest.mark.parametrize(("kind", "channels"), [(DiceCE, 2), (DiceBCE, 1), (BalancedBCE, 1)])
def test_targets_are_not_read_during_a_capture_and_are_checked_after_it(kind, channels):
    tensors = torch.randn(2, channels, 4, 4), torch.randint(0, 2, (2, 4, 4)), torch.rand(2, 4, 4)
    loss, expected = kind(), kind()(*tensors)
    with PretendDevice() as device:
        head, target, mask = (tensor.to(DEVICE) for tensor in tensors)
        device.syncs.clear()
        with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True):
            value = loss(head, target, mask)
        assert not device.syncs
        assert_close(value.cpu(), expected)
        with pytest.raises(SupervisionError, match="holds the value 7"):
            loss(head, target * 7, mask)
