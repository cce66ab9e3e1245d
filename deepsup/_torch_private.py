"""Every use of a private part of torch, each with its reason. ``tests/test_private.py`` tries them on an upgrade."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.utils import _pytree

_NATIVE = torch._C

pytree = _pytree  # DDP takes a network's output apart with it


def is_view(tensor: Tensor) -> bool:
    """An in-place operation on a view cuts the view's node out of the graph."""
    return tensor._is_view()


def version_of(tensor: Tensor) -> int:
    """The count of in-place changes: the only way to notice one without keeping a copy."""
    return tensor._version


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor. ``to_local`` would record a node in the graph."""
    shard: Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def assert_on_device(condition: Tensor, message: str) -> None:
    """An assertion that does not make the host wait. It has no public twin."""
    torch._assert_async(condition, message)


def in_func_transform() -> bool:
    """Whether ``torch.func`` is tracing, under which values can't be read nor buffers reused."""
    return _NATIVE._are_functorch_transforms_active()


def is_batched_gradient(gradient: Tensor) -> bool:
    """``autograd.grad(is_grads_batched=True)`` uses an older vmap, which :func:`in_func_transform` misses."""
    return _NATIVE._functorch.is_legacy_batchedtensor(gradient)


def in_function_forward() -> bool:
    """Whether this runs inside an autograd Function: only there is forward-mode differentiation off."""
    return not _NATIVE._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def running_backward() -> int | None:
    """Which backward pass this runs in, to tell a nested one, or activation checkpointing's second forward."""
    number: int = _NATIVE._current_graph_task_id()
    return None if number == -1 else number


def keeps_graph() -> bool:
    """Whether the running backward pass has ``retain_graph``. A node frees by itself only its saved tensors."""
    return bool(_NATIVE._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass ends. DDP uses the same."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def function_of(node: Any) -> type:
    """The ``autograd.Function`` that made a node of the graph, or the node's own class."""
    return getattr(node, "_forward_cls", type(node))


class Output(NamedTuple):
    """An output of a node's operation, whose tensor is gone. A nested tensor has the shape ``(0,)``."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def outputs_of(node: Any) -> list[Output]:
    """What the engine checks a node's incoming gradients against."""
    return [
        Output(torch.Size((0,) if each.is_nested_tensor else each.shape), each.dtype, each.device)
        for each in node._input_metadata
    ]


def shape_at(edge: GradientEdge) -> torch.Size:
    """The shape of the gradient on an edge."""
    return outputs_of(edge.node)[edge.output_nr].shape


def takes_float16(node: Any) -> bool:
    """Whether a node's gradients are float16. Heads don't tell: many networks cast them to float32."""
    return any(metadata.dtype == torch.float16 for metadata in node._input_metadata)


def saved_by(node: Any, name: str) -> Any:
    """What one of torch's own nodes has saved for its backward. Torch shows negative integers as unsigned ones."""
    value = getattr(node, f"_saved_{name}")
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def has_packed_tensors(node: Any) -> bool:
    """Whether reading its saved tensors may call a hook, as under activation checkpointing."""
    saved = (getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_"))
    tensors = (tensor for each in saved for tensor in (each if isinstance(each, tuple) else [each]))
    return any(getattr(tensor, "unpack_hook", True) is not None for tensor in tensors)


def allow_second_backward() -> None:
    """Keep ``torch.compile`` from reusing saved activations, which a second backward would need."""
    import torch._functorch.config

    torch._functorch.config.donated_buffer = False


@contextmanager
def hidden_from_ddp(nodes: Iterable[Any]) -> Iterator[None]:
    """Keep DDP with ``static_graph`` from taking a probe through these nodes for the first step's backward.

    It would reduce the gradients when the probe ends, and never after the real backward.
    """
    wrappers = [node.ddp_weakref() for node in nodes if node.name() == "_DDPSinkBackward"]
    with ExitStack() as stack:
        for ddp in wrappers:
            if ddp.static_graph:
                stack.enter_context(mock.patch.object(ddp, "_static_graph_delay_allreduce_enqueued", True))
        yield


def timeout_of(group: Any) -> timedelta | None:
    """The timeout that a process group was made with. It can be given, but not asked for."""
    for device in group._device_types:
        if (options := getattr(group._get_backend(device), "options", None)) is not None:
            timeout: timedelta = options._timeout
            return timeout
    return None


def calls_forward_alone(module: nn.Module) -> bool:
    """Whether calling the module runs ``forward`` with no hook and no compiler. Hooks can't be listed."""
    return not (module._forward_hooks or module._forward_pre_hooks or module._compiled_call_impl)


def has_gradient_hook(parameter: Tensor) -> bool:
    """Whether ``register_hook`` was called on it, which may change its gradient."""
    return bool(parameter._backward_hooks)


def hooks_its_parameters(module: nn.Module) -> bool:
    """Whether it has an old-style backward hook, which may change its parameters' gradients."""
    return bool(module._backward_hooks) and not module._is_full_backward_hook


def add_forward_hook(module: nn.Module, name: str, hook: Callable[..., Any]) -> Callable[[], None]:
    """Like ``register_forward_hook``, but ``torch.compile`` can trace it. Returns what takes the hook off again.

    A fixed key, unlike a fresh handle, lets a compiled graph be used again. Hooks that the network adds meanwhile
    stay, as those of Hugging Face's first call must. Several on one module come off in reverse order.
    """
    own: dict[Any, Any] = module._forward_hooks
    key = f"{name} of {id(module)}"  # the replicas of DataParallel share the dict
    if not torch.compiler.is_dynamo_compiling():
        own[key] = hook
        return lambda: own.pop(key)
    known = [*own, key]
    hooks = module._forward_hooks = OrderedDict({**own, key: hook})  # the compiler can't trace a change in place

    def remove() -> None:
        module._forward_hooks = own
        if added := {each: hooks[each] for each in hooks if each not in known}:
            own.update(added)

    return remove


def never_traced_first(function: Callable[..., Any]) -> None:
    """An older torch's strict export takes the first Python function that it meets for the model's ``forward``."""
    if torch.__version__ < "2.14":
        from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

        set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def metadata_assertion() -> Any:
    """The operator with which ``torch.export`` guards a cast. It keeps dead code alive."""
    return torch.ops.aten._assert_tensor_metadata.default


def unscales_itself(optimizer: Any) -> bool:
    """Whether a GradScaler leaves the unscaling to this optimizer's own step, as to a fused one's."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def without_workers(loader: Any) -> Any:
    """A copy of a loader would share its persistent workers, which draw from the original's sampler."""
    loader._iterator = None
    return loader
