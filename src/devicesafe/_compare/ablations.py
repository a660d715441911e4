"""Finding the causes of a difference by experiment: one thing is switched at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devicesafe._compare.trial import Context, Settings
from devicesafe._compat import tf32
from devicesafe._dispatch import copies
from devicesafe._dispatch.call import Call
from devicesafe._dispatch.mode import OpMode
from devicesafe._placement import CPU
from devicesafe._repair import remedies


@dataclasses.dataclass(frozen=True)
class Switch:
    name: str
    line: str  # removes the cause
    settings: Settings
    is_tf32: bool = False


class OpNames(OpMode):
    """Notes which ops run."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def handle(self, call: Call) -> Any:
        self.names.add(call.name)
        return call.run()


class _OnCpu(OpMode):
    def __init__(self, op: str) -> None:
        super().__init__()
        self.op = op

    def handle(self, call: Call) -> Any:
        if call.name != self.op or call.device.type == "cpu":
            return call.run()
        return copies.on_cpu(call, full=call.run() if call.name in remedies.FORWARD_OF.values() else None)


@contextlib.contextmanager
def _holding(hold: Callable[[], tf32.Undo]) -> Iterator[None]:
    undo = hold()
    try:
        yield
    finally:
        for step in undo:
            step()


@contextlib.contextmanager
def _exact_reductions() -> Iterator[None]:
    flags = torch.backends.cuda.matmul
    saved = flags.allow_fp16_reduced_precision_reduction, flags.allow_bf16_reduced_precision_reduction
    flags.allow_fp16_reduced_precision_reduction = flags.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        flags.allow_fp16_reduced_precision_reduction, flags.allow_bf16_reduced_precision_reduction = saved


def _math_attention() -> contextlib.AbstractContextManager[Any]:
    if hasattr(torch.nn, "attention"):
        return torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    return torch.backends.cuda.sdp_kernel(enable_flash=False, enable_mem_efficient=False)


def switches(settings: Settings, dtype: torch.dtype, ops: set[str]) -> list[Switch]:
    """The experiments that could matter for a run that met `ops`, most specific first."""
    kind = "cpu" if settings.device.type == "cpu" else "cuda"

    def under(context: Context) -> Settings:
        return dataclasses.replace(settings, contexts=(*settings.contexts, context))

    found = []
    if tf32.conv_mode(kind) and any("conv" in op or "rnn" in op for op in ops):
        line = "torch.backends.cudnn.allow_tf32 = False" if kind == "cuda" else "torch.backends.fp32_precision = 'ieee'"
        exact = under(lambda: _holding(functools.partial(tf32.hold_conv, kind)))
        found.append(Switch("TF32 in convolutions", line, exact, is_tf32=True))
    if mode := tf32.matmul_mode(kind):
        line = "torch.set_float32_matmul_precision('highest')"
        found.append(Switch(f"{mode.upper()} in matmul", line, under(lambda: _holding(tf32.hold_matmul)), is_tf32=True))
    if kind == "cuda" and (settings.autocast or dtype) in remedies.HALF:
        short = "fp16" if (settings.autocast or dtype) == torch.float16 else "bf16"
        line = f"torch.backends.cuda.matmul.allow_{short}_reduced_precision_reduction = False"
        found.append(Switch("reduced-precision reductions", line, under(_exact_reductions)))
    if any("attention" in op and "for_mps" not in op for op in ops):  # on mps, the switch does not avoid the fused op
        line = "with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH): ..."
        found.append(Switch("the attention backend", line, under(_math_attention)))
    if settings.compile is not None:
        line = (
            "torch.compiler.set_stance('force_eager')"
            if hasattr(torch.compiler, "set_stance")
            else "model = model._orig_mod"
        )
        found.append(Switch("compilation", line, dataclasses.replace(settings, compile=None)))
    if settings.autocast:
        line = f"with torch.autocast({settings.device.type!r}, enabled=False): ..."
        name = f"autocast to {str(settings.autocast).removeprefix('torch.')}"
        found.append(Switch(name, line, dataclasses.replace(settings, autocast=None)))
    if dtype in remedies.HALF:
        name = f"{str(dtype).removeprefix('torch.')} rounding (the dtype)"
        found.append(Switch(name, "model.float()", dataclasses.replace(settings, dtype=torch.float32)))
    return found


def without_op(settings: Settings, op: str) -> Switch:
    eager = dataclasses.replace(settings, compile=None, contexts=(*settings.contexts, lambda: _OnCpu(op).active()))
    return Switch(f"the kernel of {op}", "with devicesafe.guard(catalog='rules.toml'): ...  # see catalog_entry", eager)


def without_device(settings: Settings) -> Switch:
    return Switch(f"the device {settings.device.type}", "model.cpu()", dataclasses.replace(settings, device=CPU))
