"""Running one call on stand-ins for its tensors: on the CPU, in float32, or contiguous."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devicesafe import _compat
from devicesafe._dispatch import references
from devicesafe._dispatch.call import Call, map_leaves
from devicesafe._placement import CPU, move
from devicesafe._verify.judge import exact_cpu


def to_host(call: Call, copy: Callable[[Tensor], Tensor] = Tensor.cpu) -> Call:
    """The same call for the CPU."""
    host = call.map(copy)
    return host.replace(device=CPU) if call.kwargs.get("device") is not None else host


def through(call: Call, stand_in: Call, run: Callable[[Call], Any], back: Callable[[Tensor], Tensor]) -> Any:
    """Run `stand_in` for `call`: what it writes is copied to the real arguments, and its results go through `back`."""
    result = run(stand_in)
    real = {id(twin): tensor for twin, tensor in zip(stand_in.written, call.written, strict=True)}
    for twin, tensor in zip(stand_in.written, call.written, strict=True):
        if twin is not tensor:
            store(tensor, twin)
    return map_leaves(result, lambda tensor: real[id(tensor)] if id(tensor) in real else back(tensor))


def store(destination: Tensor, value: Tensor) -> None:
    """Copy in separate steps, since mps has had faults in copies that also cast or have an offset."""
    if destination.shape != value.shape:
        destination.resize_(value.shape)
    destination.copy_(move(value, destination.device, destination.dtype))


def complete(call: Call, partial: Any, full: Any = None) -> Any:
    """Add the saved state that our own references leave out: that of the result `full`, or placeholders."""
    returns = _compat.schema(call.op).returns
    if not isinstance(partial, tuple) or len(partial) >= len(returns):
        return partial
    if full is None:
        full = [torch.empty(0, device=call.device) if "Tensor" in str(r.type) else 0 for r in returns]
    return (*partial, *full[len(partial) :])


def on_cpu(call: Call, host: Call | None = None, full: Any = None) -> Any:
    """The call's result and side effects, computed on the CPU.

    If the call has already run, `host` holds its inputs as they were, and `full` its result.
    """
    device = call.result_device
    if not call.is_random or call.name in references.OWN:
        with exact_cpu():
            partial = through(call, host or to_host(call), references.run, lambda tensor: move(tensor, device))
        return complete(call, partial, full)
    # Seed from the device's stream and leave the CPU's alone, so that replaying the one replays the draw.
    seed = torch.empty((), dtype=torch.int32, device=call.device).random_(generator=call["generator"]).item()
    host = host or to_host(call)
    host = host.replace(generator=None) if call["generator"] is not None else host
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        return through(call, host, Call.run, lambda tensor: move(tensor, device))
