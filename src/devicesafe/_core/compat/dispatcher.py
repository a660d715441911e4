"""Asking the dispatcher about ops."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._ops import OpOverload

__all__ = ["OpOverload"]

_C: Any = torch._C

# They only choose among other ops. A back end that registers a kernel for one does its own choosing there.
_CHOOSERS = ("aten::lstm", "aten::scaled_dot_product_attention")
_replacements = 0


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def op_name(op: OpOverload) -> str:
    """Return the name without the overload, such as `aten::cumsum`."""
    return op._schema.name


def kernels_of(op: OpOverload, device_type: str) -> tuple[int, int]:
    """Return what changes when somebody registers a kernel for the op on this kind of device, or takes one away."""
    key = _C._dispatch_key_for_device(device_type)
    return _replacements, hash(
        tuple(line for line in _C._dispatch_dump(op.name()).splitlines() if line.startswith(key))
    )


def note_replaced_kernel() -> None:
    """Say that a kernel has changed. Two that are registered from the same line look alike to `kernels_of`."""
    global _replacements
    _replacements += 1


@functools.cache
def overloads(name: str) -> tuple[OpOverload, ...]:
    """Return the dispatcher's overloads of `namespace::name`, or none if this torch lacks the op."""
    namespace, _, short = name.partition("::")
    try:
        packet = getattr(getattr(torch.ops, namespace), short)
        found = [getattr(packet, overload) for overload in packet.overloads()]
    except (AttributeError, RuntimeError):
        return ()
    return tuple(op for op in found if _C._dispatch_has_kernel(op.name()))


@functools.cache
def may_write_arguments(name: str) -> bool:
    """Return whether the schema of one of the op's overloads says that it writes to an argument other than `out`."""
    arguments = (each for op in overloads(name) for each in op._schema.arguments if not each.kwarg_only)
    return any(each.alias_info is not None and each.alias_info.is_write for each in arguments)


def all_op_names() -> set[str]:
    return {name.partition(".")[0] for name in _C._dispatch_get_all_op_names()}


def has_kernel(op: OpOverload, key: str) -> bool:
    return _C._dispatch_has_kernel(op.name()) and _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def dispatch_key(name: str) -> torch._C.DispatchKey:
    return _C._parse_dispatch_key(name)


def backend_key(device_type: str) -> str:
    return _C._dispatch_key_for_device(device_type)


@functools.cache
def is_composite(op: OpOverload, device_type: str) -> bool:
    """Return whether the op is only a composition of others on that device, with no kernel of its own."""
    if not has_kernel(op, "CompositeImplicitAutograd"):
        return False
    if has_kernel(op, "CompositeExplicitAutograd") or has_kernel(op, "CompositeExplicitAutogradNonFunctional"):
        return False
    return op_name(op) in _CHOOSERS or not has_kernel(op, backend_key(device_type))


@functools.cache
def only_composes(name: str, device_type: str) -> bool:
    """Return whether an ordinary call of the function `name` never reaches a kernel under that name."""
    ops = [op for op in overloads(name) if not op.name().endswith("out")]
    default = [op for op in ops if op.name() == name]
    return bool(ops) and all(is_composite(op, device_type) for op in default or ops)


def run_composite(op: OpOverload, device_type: str, args: tuple[object, ...], kwargs: dict[str, Any]) -> object:
    """Run the op's C++ composition. `op.decompose` may take a Python one instead, which rounds differently."""
    key = backend_key(device_type)
    return op._op_dk(dispatch_key(key if has_kernel(op, key) else "CompositeImplicitAutograd"), *args, **kwargs)
