"""Putting a Python function in front of one op's kernel.

A dispatch mode slows every op, turns compilation off and is lost in other threads. A kernel costs only its own op,
some tens of microseconds a call, and holds in the backward thread.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from devicesafe import _compat
from devicesafe._compat import OpOverload, has_kernel

_C: Any = torch._C
_BELOW = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
_ALIASES = ("CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd", "CompositeImplicitAutograd")

_NUMBERS = (bool, int, float, complex)
_CPU = _C.DispatchKey.CPU

Real = Callable[[OpOverload, Any, Any], Any]
Handler = Callable[[OpOverload, Real, Any, Any], Any]


class Interception:
    """Calls `handler(op, real, args, kwargs)` in place of each overload of `name`, until it is removed.

    It sits below autograd, for all devices. For the device types in `above`, it also sits above autograd:
    what the handler computes there with differentiable ops needs no backward kernel.
    """

    def __init__(self, name: str, handler: Handler, above: list[str]) -> None:
        self._library: Any = torch.library.Library(name.partition("::")[0], "IMPL")
        self.is_empty = True
        for op in _compat.overloads(name):
            if has_kernel(op, "BackendSelect"):  # a factory, whose own kernel there picks the device
                continue
            self._register(op, "BackendSelect", handler, _below_autograd)
            for device_type in above:
                key = f"Autograd{_compat.backend_key(device_type)}"
                self._register(op, key, handler, functools.partial(_with_autograd, device_type))

    def _register(self, op: OpOverload, key: str, handler: Handler, real: Real) -> None:
        formals = enumerate(_compat.schema(op).arguments)
        strict = [] if _takes_numbers(op) else [i for i, formal in formals if str(formal.type) == "Tensor"]

        def kernel(*args: Any, **kwargs: Any) -> Any:
            for i in strict:
                if i < len(args) and type(args[i]) in _NUMBERS:
                    return handler(op, real, _with_tensors(args, strict), kwargs)
            return handler(op, real, args, kwargs)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="Warning only once for all operators")
            # Not Library.impl, which refuses to go on top of another Python kernel.
            self._library.m.impl(op.name(), key, torch.compiler.disable(kernel))
        self.is_empty = False

    def remove(self) -> None:
        self._library._destroy()


def _takes_numbers(op: OpOverload) -> bool:
    return _C._should_allow_numbers_as_tensors(_compat.op_name(op).partition("::")[2])


def _with_tensors(args: tuple[Any, ...], positions: list[int]) -> tuple[Any, ...]:
    """In `x % 3` the 3 is a tensor by the time that it gets here. Python sees a number, which the op would refuse."""
    lead = next((value for value in args if isinstance(value, torch.Tensor)), torch.tensor(0))

    def tensor(number: Any) -> torch.Tensor:
        dtype = torch.result_type(lead, number)
        keeps_digits = dtype.is_floating_point and lead.dim() and lead.is_floating_point()
        return torch.tensor(number, dtype=torch.promote_types(dtype, torch.float32) if keeps_digits else dtype)

    return tuple(
        tensor(x) if i in positions and isinstance(x, (int, float, complex)) else x for i, x in enumerate(args)
    )


def _below_autograd(op: OpOverload, args: Any, kwargs: Any) -> Any:
    keys = None
    for value in (*args, *kwargs.values()) if kwargs else args:
        for item in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(item, torch.Tensor):
                keys = _C._dispatch_keys(item) if keys is None else keys | _C._dispatch_keys(item)
    key = _CPU if keys is None else (keys & _BELOW).highestPriorityTypeId()
    if _C._meta_in_tls_dispatch_include() and key == _CPU:
        key = _C.DispatchKey.Meta
    return op._op_dk(_resolved(op, key), *args, **kwargs)


@functools.cache
def _resolved(op: OpOverload, key: Any) -> Any:
    """`_op_dk` takes the key that a kernel was registered under, which may be an alias."""
    if _C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return key
    return next((_compat.dispatch_key(alias) for alias in _ALIASES if has_kernel(op, alias)), key)


def _with_autograd(device_type: str, op: OpOverload, args: Any, kwargs: Any) -> Any:
    if _compat.is_composite(op, device_type):
        return _compat.open_composite(op, device_type, args, kwargs)
    return op._op_dk(_C.DispatchKey.Autograd, *args, **kwargs)
