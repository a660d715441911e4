"""Private and version-dependent APIs: torch's here, and each framework's in a module of its own.

`tests/test_compat.py` fails when one of them moves.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from devicesafe._compat.patching import patched

__all__ = ["OpOverload", "TorchDispatchMode"]

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C

no_autocast = _C._DisableAutocast
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled  # which leaves mps out
_MPS_AUTOCAST = hasattr(_C.DispatchKey, "AutocastMPS")


def autocast_is_on() -> bool:
    return any_autocast() or (_MPS_AUTOCAST and torch.is_autocast_enabled("mps"))


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype of the autocast block that this thread is in, for that kind of device."""
    if hasattr(torch, "get_autocast_dtype"):
        is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        return torch.get_autocast_dtype(device_type) if is_on else None
    if device_type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if device_type == "cuda" and torch.is_autocast_enabled() else None


@contextlib.contextmanager
def no_transformer_fast_path() -> Iterator[None]:
    """The fast path of `nn.TransformerEncoder` zeroes padded positions, and only some devices and dtypes take it."""
    switches = getattr(torch.backends, "mha", None)  # from torch 2.3
    with patched(switches, "_is_fastpath_enabled", False) if switches else contextlib.nullcontext():
        yield


def when_initialised(device_type: str, callback: Callable[[], None]) -> None:
    """Call back when this process first uses "cuda" or "xpu", without making it do so."""
    if lazy_call := getattr(getattr(torch, device_type, None), "_lazy_call", None):
        lazy_call(callback)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def shared_store() -> Any:
    """The key-value store through which the ranks found each other. Using it is no collective."""
    return torch.distributed.distributed_c10d._get_default_store()


def global_rank() -> int:
    if is_distributed():
        return torch.distributed.get_rank()
    text = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or ""
    return int(text) if text.isdecimal() else 0


def version_of(tensor: torch.Tensor) -> int:
    """A number that rises when the tensor is written to. Inference tensors have none, and give 0."""
    return 0 if tensor.is_inference() else tensor._version


def with_version(make: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    """`make(*args)`, as a tensor whose writes `version_of` counts even in inference mode."""
    if not torch.is_inference_mode_enabled():
        return make(*args)
    with torch.inference_mode(False), torch.no_grad():
        return make(*args)


def tensor_slots(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts in which a module keeps its parameters, its buffers and its other attributes."""
    return (module._parameters, module._buffers, vars(module))


# ---- ops -------------------------------------------------------------------------------------------------------


def schema(op: OpOverload) -> Any:
    return op._schema


def op_name(op: OpOverload) -> str:
    """The name without the overload, such as `aten::cumsum`."""
    return op._schema.name


@functools.cache
def overloads(name: str) -> tuple[OpOverload, ...]:
    """The dispatcher's overloads of `namespace::name`; none if this torch lacks the op."""
    namespace, _, short = name.partition("::")
    try:
        packet = getattr(getattr(torch.ops, namespace), short)
        found = [getattr(packet, overload) for overload in packet.overloads()]
    except (AttributeError, RuntimeError):
        return ()
    return tuple(op for op in found if _C._dispatch_has_kernel(op.name()))


def all_op_names() -> set[str]:
    return {name.partition(".")[0] for name in _C._dispatch_get_all_op_names()}


def has_kernel(op: OpOverload, key: str) -> bool:
    return _C._dispatch_has_kernel(op.name()) and _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def dispatch_key(name: str) -> Any:
    return _C._parse_dispatch_key(name)


def backend_key(device_type: str) -> str:
    return _C._dispatch_key_for_device(device_type)


# They only choose among other ops. The simulated device has to do that choosing in kernels of its own.
_CHOOSERS = ("aten::lstm", "aten::scaled_dot_product_attention")


@functools.cache
def is_composite(op: OpOverload, device_type: str) -> bool:
    """Whether the op is only a composition of others on that device, with no kernel of its own."""
    own = has_kernel(op, backend_key(device_type)) and op_name(op) not in _CHOOSERS
    return has_kernel(op, "CompositeImplicitAutograd") and not own


def only_composes(name: str, device_type: str) -> bool:
    """Whether an ordinary call of the function `name` never reaches a kernel under that name."""
    ops = [op for op in overloads(name) if not op.name().endswith("out")]
    return bool(ops) and all(is_composite(op, device_type) for op in [op for op in ops if op.name() == name] or ops)


def open_composite(op: OpOverload, device_type: str, args: Any, kwargs: Any) -> Any:
    """Run the C++ composition. `op.decompose` may take a Python one instead, which changes what runs."""
    key = backend_key(device_type) if has_kernel(op, backend_key(device_type)) else "CompositeImplicitAutograd"
    return op._op_dk(dispatch_key(key), *args, **kwargs)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the ops of the block from every dispatch and function mode."""
    with _disable_current_modes(), _C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def autograd_on() -> Iterator[None]:
    """Record gradients, also below autograd (in a kernel or a mode's handler), where `enable_grad` is not enough."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for key in ("AutogradFunctionality", "ADInplaceOrView"):
            stack.enter_context(_C._SetExcludeDispatchKeyGuard(getattr(_C.DispatchKey, key), False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
        yield


@contextlib.contextmanager
def subclasses_allowed() -> Iterator[None]:
    """Let tensor subclasses be made under a dispatch mode, which otherwise claims the new tensor for plain Tensor."""

    def hidden(method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with _disable_current_modes():
                return method(*args, **kwargs)

        return run

    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(torch.Tensor, "__new__", staticmethod(hidden(torch.Tensor.__new__))))
        if torch.__version__ < "2.7":
            stack.enter_context(patched(torch.Tensor, "as_subclass", hidden(torch.Tensor.as_subclass)))
        yield


def last_sequence_number() -> int:
    """The number of the autograd node that was made last in this thread. A mode sees an op after its node is made."""
    return _C._autograd._get_sequence_nr() - 1


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def current_autograd_node() -> Any:
    """The node whose backward this thread is running, or None."""
    return _C._current_autograd_node()


# ---- torch.compile ---------------------------------------------------------------------------------------------


# Dynamo folds this very function to True while it traces.
is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def dynamo_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


# False only where no frame can be compiled. torch's own getter takes a fraction of the time of switching Dynamo off.
dynamo_may_run: Callable[[], Any] = getattr(_C._dynamo.eval_frame, "get_eval_frame_callback", dynamo_is_loaded)


def constant_when_traced(fn: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def _call(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)


@functools.cache
def uncompiled_caller() -> Callable[..., Any]:
    """A function `call(fn, *args)` that Dynamo neither traces nor looks into."""
    return torch.compiler.disable(_call)


break_graph_and_call = torch._disable_dynamo(_call)  # the same, and safe to name in code that is being traced


def tracing_one_graph() -> bool:
    """Whether the trace in progress forbids graph breaks (`fullgraph=True`, or export)."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        tracer = InstructionTranslator.current_tx()
        return bool(tracer.one_graph or getattr(tracer, "error_on_graph_break", False))
    except AttributeError:
        return True


def force_eager() -> contextlib.AbstractContextManager[Any]:
    """Run compiled functions eagerly for now; one that is called under a dispatch mode is never compiled again."""
    if not dynamo_is_loaded():
        return contextlib.nullcontext()
    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return _no_frame_hook()


@contextlib.contextmanager
def _no_frame_hook() -> Iterator[None]:
    # Before torch 2.6 there are no stances: keep compiled wrappers from switching Dynamo on.
    module: Any = sys.modules["torch._dynamo.eval_frame"]
    real = module.set_eval_frame
    module.set_eval_frame = lambda callback: None
    try:
        yield
    finally:
        module.set_eval_frame = real
