"""Repairs of faults in torch's Python code, where no single op is wrong."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from devicesafe._compat.patching import patched
from devicesafe._dispatch.retry_on_cpu import Tolerant

MPS = torch.device("mps", 0)

# (rule id, device, subject, whether the fault is plain to see) -> None to leave it alone, or a function that reports it
Decide = Callable[[str, torch.device, str, bool], Callable[[], None] | None]


def install(stack: contextlib.ExitStack, device_types: list[str], decide: Decide, repair: bool) -> None:
    """Patch until `stack` closes. Without `repair`, the faults are only reported."""
    _muon(stack, decide, repair)
    if "mps" in device_types:
        _checkpoint(stack, decide, repair)
        _grad_scaler(stack, decide, repair)


def _muon(stack: contextlib.ExitStack, decide: Decide, repair: bool) -> None:
    """Newton-Schulz normalises a bfloat16 input in place (https://github.com/pytorch/pytorch/pull/194664)."""
    module: Any = sys.modules.get("torch.optim._muon")
    if not all(hasattr(module, name) for name in ("_single_tensor_muon", "_zeropower_via_newtonschulz")):
        return
    step, orthogonalise = module._single_tensor_muon, module._zeropower_via_newtonschulz
    decided = functools.cache(lambda device: decide("muon-bf16-momentum", device, "Muon", False))

    def patched_step(params: Any, *args: Any, **options: Any) -> Any:
        exposed = [p for p in params if p.dtype == torch.bfloat16 and not options.get("nesterov")]
        if exposed and (report := decided(exposed[0].device)):
            report()
            if repair:
                with patched(module, "_zeropower_via_newtonschulz", lambda x, *a: orthogonalise(x.clone(), *a)):
                    return step(params, *args, **options)
        return step(params, *args, **options)

    stack.enter_context(patched(module, "_single_tensor_muon", patched_step))


def _checkpoint(stack: contextlib.ExitStack, decide: Decide, repair: bool) -> None:
    """Checkpointing replays a device's random state only if the device's module has `_initialized`.

    See https://github.com/pytorch/pytorch/issues/127676.
    """
    report = None if hasattr(torch.mps, "_initialized") else decide("mps-checkpoint-rng", MPS, "checkpoint", True)
    if report is None:
        return
    get_state, set_state = torch.mps.get_rng_state, torch.mps.set_rng_state
    set_device_states = torch.utils.checkpoint.set_device_states
    names_device = "device_type" in inspect.signature(set_device_states).parameters
    replays: list[torch.Tensor] = []

    def replay(devices: Any, states: Any, **options: Any) -> None:
        if not states or not (options.get("device_type") == "mps" if names_device else not torch.cuda.is_initialized()):
            return set_device_states(devices, states, **options)
        if repair:
            set_state(states[0])
        replays.append(get_state())

    def restore(state: torch.Tensor, *device: Any) -> None:
        drew = bool(replays) and not torch.equal(replays.pop(), get_state())
        set_state(state)
        if drew:
            report()

    for owner, name, value in (
        (torch.mps, "_initialized", True),
        (torch.mps, "device", getattr(torch.mps, "device", contextlib.nullcontext)),
        (torch.mps, "get_rng_state", lambda device="mps": get_state()),
        (torch.mps, "set_rng_state", lambda new_state, device="mps": restore(new_state)),
        (torch.utils.checkpoint, "set_device_states", replay),
    ):
        stack.enter_context(patched(owner, name, value))


def _grad_scaler(stack: contextlib.ExitStack, decide: Decide, repair: bool) -> None:
    """In torch 2.7, GradScaler calls `.double()`, and its own two ops have no kernels for mps."""
    scaler = getattr(torch.amp, "GradScaler", None)

    def refused(function: str, error: Exception, needs_float64: bool) -> bool:
        if report := decide("mps-gradscaler-float64", MPS, "GradScaler", True):
            report()
        return repair and report is not None

    def forgiving(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(self: Any, *args: Any, **kwargs: Any) -> Any:
            on_mps = getattr(self, "_scale", None) is not None and self._scale.is_mps
            with Tolerant(refused) if on_mps else contextlib.nullcontext():
                return method(self, *args, **kwargs)

        return run

    for name in ("unscale_", "update", "_check_inf_per_device") if scaler else ():
        stack.enter_context(patched(scaler, name, forgiving(getattr(scaler, name))))
