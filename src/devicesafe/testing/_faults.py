"""Planting faults in the simulated device's kernels."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devicesafe._core.compat.dispatcher import OpOverload, dispatch_key, has_kernel, note_replaced_kernel, overloads
from devicesafe._core.errors import InputError
from devicesafe._core.rules.loader import canonical_op
from devicesafe.testing import _kernels
from devicesafe.testing._build import native, require_loaded

Kernel = Callable[..., Any]
Op = OpOverload | torch._ops.OpOverloadPacket | str
_INNER = {"aten::scaled_dot_product_attention": "aten.bmm, or the fused op", "aten::lstm.input": "aten._lstm_mps"}


@dataclasses.dataclass
class Fault:
    """A planted fault. Assert on its `calls`: a fault that never fired proves nothing."""

    calls: int = 0


@contextlib.contextmanager
def inject(op: Op, fn: Kernel) -> Iterator[Fault]:
    """Replace the device's kernel for `op` by `fn(real, *args, **kwargs)`. CPU tensors are not affected.

    `op` is an overload (`aten.add_.Tensor`), or a packet (`aten.add_`) or name (`"add_"`) for all of its overloads.
    `fn` gets device tensors, and `real` is the healthy kernel. Work done inside `fn` is not counted.
    """
    require_loaded()
    fault, state = Fault(), threading.local()
    kernels = {each: _faulty(_healthy(each), fn, fault, state) for each in _overloads(op)}
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="Warning only once for all operators")
            for overload, kernel in kernels.items():
                # Library.impl refuses a second Python kernel for one op, which would forbid nested faults.
                library.m.impl(overload.name(), "MPS", kernel)  # type: ignore[union-attr]
        note_replaced_kernel()
        yield fault
    finally:
        note_replaced_kernel()
        library._destroy()


def unimplemented(op: Op) -> contextlib.AbstractContextManager[Fault]:
    """Make `op` raise NotImplementedError on the device, as an op with no mps kernel does."""

    def fail(real: Kernel, *args: object, **kwargs: object) -> None:
        raise NotImplementedError(f"The operator '{_name(op)}' is not currently implemented for the MPS device.")

    return inject(op, fail)


def _name(op: Op) -> str:
    if isinstance(op, str):
        return canonical_op(op)
    if isinstance(op, (OpOverload, torch._ops.OpOverloadPacket)):
        return op.name() if isinstance(op, OpOverload) else op._qualified_op_name
    raise InputError(f"{op!r} is no op. Give one of torch.ops.aten, such as torch.ops.aten.cumsum, or its name.")


def _overloads(op: Op) -> list[OpOverload]:
    given = (op,) if isinstance(op, OpOverload) else overloads(_name(op))
    if not given:
        raise InputError(f"torch {torch.__version__} has no op {_name(op)}.")
    found = [o for o in given if has_kernel(o, "MPS") or not has_kernel(o, "CompositeImplicitAutograd")]
    for overload in found:
        if overload.name() in _INNER:
            raise InputError(f"{_name(op)} decomposes before it reaches the device. Use {_INNER[overload.name()]}.")
    if not found:
        raise InputError(f"{_name(op)} decomposes before it reaches the device. See counting().ops for what does.")
    return found


def _healthy(overload: OpOverload) -> Kernel:
    name = overload.name()
    if name in _kernels.KERNELS:
        return _kernels.KERNELS[name]
    decomposes = has_kernel(overload, "CompositeExplicitAutograd") and not has_kernel(overload, "CPU")
    # device.cpp also registers its kernel under this otherwise unused key.
    key = "CompositeExplicitAutograd" if decomposes and name not in _kernels.RUN_WHOLE else "TESTING_ONLY_GenericMode"
    return functools.partial(overload._op_dk, dispatch_key(key))


def _faulty(real: Kernel, fn: Kernel, fault: Fault, state: threading.local) -> Kernel:
    def kernel(*args: object, **kwargs: object) -> object:
        if getattr(state, "inside", False):
            return real(*args, **kwargs)
        fault.calls += 1
        state.inside, was_muted = True, native.mute(True)
        try:
            return fn(real, *args, **kwargs)
        finally:
            state.inside = False
            native.mute(was_muted)

    return kernel
