"""A pretend accelerator. Its tensors hold real CPU numbers, and follow CUDA's rules on mixing devices.

It runs no kernel of CUDA or Metal, so it shows where a tensor lives and when the host would wait, and nothing of speed
or rounding. ``install`` changes torch for good: ``conftest.py`` calls it in a process of its own.
"""

import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

import deepsup

DEVICE = "pretend:0"
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

_PACKAGE = str(Path(deepsup.__file__).parent)
_INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_"}
_FILLING = {"masked_fill", "masked_fill_", "index_fill", "index_fill_"}  # CUDA reads their value on the host
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_open = []


class Sync(NamedTuple):
    """A wait of the host, at the innermost line of deepsup that led to it. ``file`` is empty if none did."""

    cause: str
    file: str = ""
    line: int = 0


class PretendDevice(TorchDispatchMode):
    """Inside ``with PretendDevice() as device``, tensors can be made on ``DEVICE`` and moved there.

    Args:
        mps: Be Apple's MPS: refuse float64, and adaptive average pooling in 3D or where sizes don't divide.

    Attributes:
        syncs: How often the host has waited, by ``Sync``.
        steps: The same for each training batch, if the Trainer has a ``StepSyncs``.
    """

    def __init__(self, mps=False):
        super().__init__()
        self.mps, self.syncs, self.steps = mps, Counter(), []

    def __enter__(self):
        _open.append(self)
        return super().__enter__()

    def __exit__(self, *exception):
        _open.pop()
        return super().__exit__(*exception)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        if not any(_is_on_device(leaf) or _is_pretend(leaf) for leaf in leaves):
            return op(*args, **kwargs)
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # in inference mode, nothing has taken it apart yet
                return op.decompose(*args, **kwargs)
        name, tensors = op.overloadpacket.__name__, [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        _refuse_mixed_devices(op, name, args, kwargs, tensors)
        _refuse_nondeterministic(name)
        if self.mps:
            _refuse_as_mps(name, args, kwargs)
        if cause := _cause_of_sync(op, name, args, kwargs):
            self.syncs[Sync(cause, *_line_of_deepsup())] += 1
        return _compute(op, args, kwargs, tensors)


class PretendTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64 and _open[-1].mps:
            raise _no_float64()
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(cls, values.shape, **layout, dtype=values.dtype, device=DEVICE)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _open[-1].__torch_dispatch__(op, types, args, kwargs)

    @property
    def is_cuda(self):
        return not _open[-1].mps

    @property
    def is_mps(self):
        return _open[-1].mps

    # torch refuses the following to a subclass, or gives one without its values.

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.cpu().numpy(force=True)

    def as_subclass(self, cls):
        return self

    def __repr__(self):
        return f"PretendTensor({self.on_host!r})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)


def _is_pretend(device):
    return isinstance(device, torch.device) and device.type == "pretend"


def _is_on_device(tensor):
    return isinstance(tensor, PretendTensor)


def _compute(op, args, kwargs, tensors):
    host_args, host_kwargs = tree_map_only(PretendTensor, lambda tensor: tensor.on_host, (args, kwargs))
    if (destination := kwargs.get("device")) is not None:
        host_kwargs["device"] = torch.device("cpu")
    result = op(*host_args, **host_kwargs)
    if destination is not None and not _is_pretend(destination):
        return result
    if torch.Tag.inplace_view in op.tags:
        return return_and_correct_aliasing(op, args, kwargs, args[0])
    if op._schema.is_mutable:
        given = {id(getattr(tensor, "on_host", tensor)): tensor for tensor in tensors}
        return tree_map_only(Tensor, lambda out: given[id(out)] if id(out) in given else PretendTensor(out), result)
    if op.is_view and args[0].is_inference() != torch.is_inference_mode_enabled():
        with torch.inference_mode(args[0].is_inference()):  # a view is of its base's kind
            return tree_map_only(Tensor, PretendTensor, result)
    return tree_map_only(Tensor, PretendTensor, result)


def _refuse_mixed_devices(op, name, args, kwargs, tensors):
    """CUDA takes host tensors only to copy them, as indices, and as scalars of element-wise operations."""
    if name == "copy_" or kwargs.get("device") is not None:
        return
    on_host = [tensor for tensor in tensors if not _is_on_device(tensor)]
    if name in _INDEXING:
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in args[1])]
    if torch.Tag.pointwise in op.tags or name in {"fill_", *_FILLING, *_INDEXING} or name.startswith("_foreach"):
        written = (args[0] if name.endswith("_") else None, kwargs.get("out"))
        on_host = [tensor for tensor in on_host if tensor.ndim or any(tensor is each for each in written)]
    if on_host:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {DEVICE} and cpu.")


def _refuse_nondeterministic(name):
    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    if name == "nll_loss2d_forward" and torch.are_deterministic_algorithms_enabled() and is_strict:
        raise RuntimeError(
            "nll_loss2d_forward_out_cuda_template does not have a deterministic implementation, but you set "
            "'torch.use_deterministic_algorithms(True)'. You can turn off determinism just for this operation, or you "
            "can use the 'warn_only=True' option, if that's acceptable for your application."
        )


def _refuse_as_mps(name, args, kwargs):
    if kwargs.get("dtype") == torch.float64:  # also on the way to the host, as the device does the cast
        raise _no_float64()
    if name == "_adaptive_avg_pool3d":
        raise NotImplementedError(f"The operator 'aten::{name}' is not currently implemented for the MPS device.")
    if name == "_adaptive_avg_pool2d":
        pairs = list(zip(args[0].shape[-2:], args[1], strict=True))
        if any(old % new for old, new in pairs) and any(new % old for old, new in pairs):
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes.")


def _no_float64():
    return TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")


def _cause_of_sync(op, name, args, kwargs):
    if name == "_to_copy":
        arrives = _is_pretend(kwargs.get("device") or args[0].device)
        return _cause_in_copy(_is_on_device(args[0]), arrives, kwargs.get("non_blocking"))
    if name == "copy_":
        return _cause_in_copy(_is_on_device(args[1]), _is_on_device(args[0]), any(args[2:]))
    if name in _INDEXING:
        return _cause_in_indexing([index for index in args[1] if index is not None], *args[2:3])
    if name in _FILLING:
        return name if _is_on_device(args[-1]) else None
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return None
    return name if name == "nms" or _READING.intersection(op.tags) else None


def _cause_in_copy(leaves_device, arrives_on_device, non_blocking):
    if leaves_device and not arrives_on_device:
        return "copy to the host"
    return "copy from the host" if not leaves_device and not non_blocking else None


def _cause_in_indexing(indices, value=None):
    puts_host_scalar = value is not None and not _is_on_device(value)
    if any(index.dtype == torch.bool for index in indices):
        is_a_fill = puts_host_scalar and len(indices) == 1 and _is_on_device(indices[0])
        return None if is_a_fill else "boolean index"
    return "copy from the host" if puts_host_scalar or not all(map(_is_on_device, indices)) else None


def _line_of_deepsup():
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return (Path(frame.f_code.co_filename).relative_to(_PACKAGE).as_posix(), frame.f_lineno) if frame else ()


class _Backend(backend_registration._DummyBackendModule if IS_POSSIBLE else object):
    """What ``torch.cuda`` is to CUDA. The device draws from the CPU's generator, so it has no state of its own."""

    def get_rng_state(self, device=None):
        return torch.zeros(1, dtype=torch.uint8)

    def set_rng_state(self, state, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def install():
    backend_registration._setup_privateuseone_for_python_backend("pretend", _Backend())
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device=) then shows as a copy
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # a parameter can't change class in place
    torch.autograd.set_multithreading_enabled(False)  # backward stays on the stack that has deepsup's lines
    torch.cuda.is_current_stream_capturing = lambda: False  # its tensors say is_cuda, and there is no driver to ask
    torch.accelerator.is_available = lambda: False  # else optimizers and loaders ask for streams and pinned memory


class _Accelerator(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass


def strategy():
    """What puts a Trainer with ``accelerator="auto"`` on the device."""
    return pl.strategies.SingleDeviceStrategy(DEVICE, _Accelerator())


class StepSyncs(pl.Callback):
    """Splits the open device's syncs by training step.

    A step lasts from one batch's start to the next one's, so it includes other callbacks, the scheduler and a batch's
    transfer. An epoch's last step ends with its batch.
    """

    def __init__(self):
        self._device, self._before = _open[-1], None

    def on_train_batch_start(self, trainer, *_):
        self._close_step()
        self._before = self._device.syncs.copy()

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_last_batch:
            self._close_step()

    def _close_step(self):
        if self._before is not None:
            self._device.steps.append(self._device.syncs - self._before)
        self._before = None
