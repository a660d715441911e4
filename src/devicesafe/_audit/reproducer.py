"""A standalone script that shows a fault, and a catalogue entry for it.

Its inputs are synthetic, with the real ones' shapes, strides, dtypes and order of magnitude. The script is tried at
once, so that it says truly whether those show the fault.
"""

from __future__ import annotations

import dataclasses
import datetime
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from devicesafe import _compat
from devicesafe._audit.auditor import Case
from devicesafe._catalog import host, probing
from devicesafe._compat import tf32
from devicesafe._dispatch import references
from devicesafe._dispatch.call import Call, leaves
from devicesafe._errors import plain
from devicesafe._repair import remedies

_SCRIPT = '''\
"""{title}

{provenance}
Needs torch alone. Exits with 1 if the fault shows, and with 0 if it does not.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

DEVICE = {device!r}
LIMIT = {limit:.1e}  # of the largest right value
DATA = None
# (shape, strides, offset, dtype, how it is filled)
LAYOUTS = [
{layouts}]


def values():
    generator = torch.Generator().manual_seed(0)
    fills = {{
        "normal": lambda shape, mean, std: mean + std * torch.randn(shape, generator=generator),
        "uniform": lambda shape, low, high: low + (high - low) * torch.rand(shape, generator=generator),
        "integers": lambda shape, low, high: torch.randint(low, high + 1, shape, generator=generator),
    }}
    return DATA or [fills[fill](shape, *numbers).to(dtype) for shape, _, _, dtype, (fill, *numbers) in LAYOUTS]


def strided(value, shape, strides, offset, *_):
    size = offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides))
    storage, row = torch.zeros(size, dtype=value.dtype), tuple(slice(None if s else 1) for s in strides)
    storage.as_strided(shape, strides, offset)[row] = value[row]
    return storage.to(DEVICE).as_strided(shape, strides, offset)


def gradients(function, inputs, grads):
    inputs = [x.detach().requires_grad_() for x in inputs]
    pairs = [(y, g) for y, g in zip(flat(function(*inputs)), grads) if g is not None]
    return torch.autograd.grad([y for y, _ in pairs], inputs, [g.view_as(y) for y, g in pairs])


def flat(x):
    return [t for item in x for t in flat(item)] if isinstance(x, (list, tuple)) else [x]


def run(t, device, wide):
    real = lambda dtype: torch.float64 if wide and dtype.is_floating_point else dtype  # noqa: E731
{body}


def error():
    found = [strided(value, *layout) for value, layout in zip(values(), LAYOUTS)]
    right = [x.cpu().clone(memory_format=torch.contiguous_format) for x in found]
    right = [x.double() if x.is_floating_point() and i not in {float32} else x for i, x in enumerate(right)]
    results = zip([*flat(run(found, DEVICE, False)), *found], [*flat(run(right, "cpu", True)), *right])
    worst = 0.0
    for a, b in results:
        if torch.is_tensor(a) and torch.is_tensor(b) and b.numel():
            a, b = a.detach().cpu().double(), b.detach().double()
            if a.shape != b.shape:
                return float("inf")
{compare}
            off = (a - b).abs().where((a != b) & ~b.isnan(), 0).nan_to_num(float("inf"), float("inf"))
            worst = max(worst, float(off.max() / b.abs().nan_to_num(0, 0).max().clamp_min(1e-300)))
    return worst

'''
_END = """
torch.backends.cudnn.allow_tf32 = False
saved = Path(globals().get("__file__", "")).parent / "NAME-inputs.pt"  # the real inputs, if they were asked for
DATA = torch.load(saved) if saved.exists() else None
measured = error()
print(f"torch {torch.__version__} on {DEVICE}: error {measured:.3g}, limit {LIMIT}:", end=" ")
print("WRONG" if measured > LIMIT else "no fault")
sys.exit(int(measured > LIMIT))
"""
_MOMENTS = """\
            a, b = (torch.stack([x.mean(), x.std(), x.square().mean().sqrt()]) for x in (a, b))  # it is random"""

_ATTENTION = """\
    def attend(q, k, v):
        mask = {mask}
        k, v = (x.repeat_interleave(n, -3) if (n := q.shape[-3] // x.shape[-3]) > 1 else x for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal={is_causal}, scale={scale})
"""
_LSTM = """\
    def lstm(x, h, c, *weights):
        return torch.lstm(x, (h, c), weights, {has_biases}, {num_layers}, 0.0, True, {bidirectional}, {batch_first})
"""
_BATCH_NORM = "    norm = lambda x, w: F.batch_norm(x, None, None, w, training=True, eps={epsilon})  # noqa: E731\n"
# Ops that the CPU lacks, or that need their forward's saved state, are reached through the function that runs them.
_BODIES = {
    **dict.fromkeys(references.ATTENTION, _ATTENTION + "    return attend({query}, {key}, {value})"),
    **{
        f"{name}_backward": _ATTENTION + "    return gradients(attend, [{query}, {key}, {value}], [t[0]])"
        for name in references.ATTENTION
    },
    "aten::_lstm_mps": _LSTM + "    return lstm({input}, *{hx}, *{params})",
    "aten::lstm_mps_backward": _LSTM
    + "    return gradients(lstm, [{input}, *{hx}, *{params}], [{grad_y}, {grad_hy}, {grad_cy}])",
    "aten::linear_backward": "    return gradients(F.linear, [t[0], t[2], t[2][:, 0].clone()], [t[1]])",
    "aten::max_pool2d_backward": "    window = {kernel_size}, {stride}, {padding}, {dilation}, {ceil_mode}\n"
    "    return gradients(lambda x: torch.max_pool2d(x, *window), [t[1]], [t[0]])",
    "aten::cudnn_batch_norm": _BATCH_NORM + "    return norm({input}, {weight})",
    "aten::cudnn_batch_norm_backward": _BATCH_NORM + "    return gradients(norm, [{input}, {weight}], [{grad_output}])",
}
_UNSTABLE = ("aten::sort", "aten::topk", "aten::native_batch_norm", "aten::max_pool2d_with_indices")


@dataclasses.dataclass(frozen=True)
class Reproducer:
    name: str  # fit for a file
    script: str
    shows_fault: bool | None  # with synthetic inputs; None if it was too large to try
    inputs: list[Tensor] | None  # the real ones, kept only where the synthetic ones fail
    entry: str


def make(case: Case, remedy: str | None = None) -> Reproducer:
    call, facts = case.call, host.current(case.call.device)
    name = re.sub(r"[^a-z0-9]+", "-", f"{call.device.type}-{call.name.removeprefix('aten::')}".lower()).strip("-")
    whole = case.sample.before[0] if case.sample.is_whole else None
    samples = case.sample.before[0].tensors
    fields = {
        "title": plain(f"{call.name} is wrong on {facts}.").replace("\\", "/").replace('"', "'"),
        "device": call.device.type,
        "limit": _limit(call),
        "layouts": "".join(
            f"    ({tuple(t.shape)}, {t.stride()}, {min(t.storage_offset(), 64)}, {t.dtype}, {_fill(values)}),\n"
            for t, values in zip(call.tensors, samples, strict=True)
        ),
        "float32": [i for i, t in enumerate(call.tensors) if any(t is x for x in _kept_narrow(call))],
        "body": _body(call),
        "compare": _MOMENTS if call.is_random else "",
    }
    shows = _shows_fault(_SCRIPT.format(provenance="", **fields), call.device) if whole else None
    provenance = {
        True: "Its inputs are synthetic, and showed the fault when it was written.",
        False: "Its inputs are synthetic, and did NOT show the fault, which depends on the values. To add the real\n"
        "inputs, run the step under devicesafe.audit() and call report.save_reproducers(folder, include_data=True).",
        None: "Its inputs are synthetic. The op was too large to try the script during the run.",
    }[shows]
    inputs = whole.tensors if whole and not shows else None
    script = _SCRIPT.format(provenance=provenance, **fields) + _END.replace("NAME", name)
    return Reproducer(name, script, shows, inputs, _entry(case, name, remedy))


def save(made: Reproducer, folder: Path, include_data: bool = False) -> list[Path]:
    """Write the script and a rule file, and with `include_data` the real inputs if the script needs them."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{made.name}.py", folder / f"{made.name}.toml"]
    paths[0].write_text(made.script, encoding="utf-8")
    paths[1].write_text(made.entry, encoding="utf-8")
    if include_data and made.inputs is not None:
        paths.append(folder / f"{made.name}-inputs.pt")
        torch.save(made.inputs, paths[-1])
    return paths


def _kept_narrow(call: Call) -> list[Any]:
    return list(leaves([call[name] for name in ("grad_scale", "found_inf", "inv_scale", "state_steps")]))


def _limit(call: Call) -> float:
    if call.is_random:
        return min(0.5, 0.01 + 8 / math.sqrt(max((t.numel() for t in call.tensors), default=256) or 1))
    eps = max((torch.finfo(t.dtype).eps for t in call.tensors if t.is_floating_point()), default=2.0**-23)
    return 3 * eps if eps > 1e-4 else max(eps, 2.0**-23) * (30 if call.info.is_pointwise else 500)


def _fill(values: Tensor) -> tuple[Any, ...]:
    """How to make values like these. Only their order of magnitude is passed on."""
    if not values.numel() or values.is_complex():
        return ("normal", 0, 1)
    if not values.is_floating_point():
        return ("integers", max(int(values.min()), 0) if values.max() >= 0 else int(values.min()), int(values.max()))
    finite = values.double().nan_to_num(0, 0, 0).clamp(-1e4, 1e4)
    if not finite.any():
        return ("normal", 0, 0)
    scale = 10.0 ** round(math.log10(float(finite.square().mean().sqrt()) or 1e-30))
    if finite.min() >= 0:
        return ("uniform", scale / 10, scale) if finite.numel() > 1 else ("normal", scale, 0)
    return ("normal", 0, scale)


def _body(call: Call) -> str:
    numbers = iter(range(len(call.tensors)))

    def code(value: Any) -> str:
        if isinstance(value, Tensor):
            return f"t[{next(numbers)}]"
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(code, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        special = {torch.dtype: f"real({value})", torch.device: "device", torch.Generator: "None"}
        return next((text for kind, text in special.items() if isinstance(value, kind)), repr(value))

    args, kwargs = [code(value) for value in call.args], {name: code(value) for name, value in call.kwargs.items()}
    if call.name in _BODIES:
        named = {name: repr(value) for name, value in call.arguments.items() if not isinstance(value, Tensor)}
        named |= dict(zip(call.info.parameters, args, strict=False)) | kwargs
        return _BODIES[call.name].format(**named, mask=named.get("attn_mask") or named.get("attn_bias"))
    arguments = ", ".join([*args, *(f"{name}={text}" for name, text in kwargs.items())])
    overload = call.op.name().partition(".")[2] or "default"
    first_only = "[0]" * (call.name in _UNSTABLE)
    return f"    return torch.ops.{_compat.op_name(call.op).replace('::', '.')}.{overload}({arguments}){first_only}"


def _shows_fault(script: str, device: torch.device) -> bool:
    def attempt() -> bool:
        scope: dict[str, Any] = {}
        exec(script, scope)
        return scope["error"]() > scope["LIMIT"]

    undo = tf32.hold_conv(device.type) + tf32.hold_matmul()
    try:
        return bool(probing.in_clean_thread(attempt, device))
    finally:
        for step in undo:
            step()


def _entry(case: Case, name: str, remedy: str | None) -> str:
    call, facts = case.call, host.current(case.call.device)
    ops = [call.name.removeprefix("aten::")]
    lines = {
        "id": f"our-{name}",
        "device": call.device.type,
        "ops": ops,
        "summary": plain(f"{call.name} is wrong in {case.place.phase}: {case.verdict}"),
        "torch": f"=={facts.torch.partition('+')[0]}",
        "remedy": remedy if remedy in remedies.COSTS else "cpu",
        "evidence": "measured",
        "condition": f"Seen with {call.describe()}, on {facts}.",
    }
    body = "".join(f"{key} = {json.dumps(value)}\n" for key, value in lines.items())
    return f"format = 1\n\n[[fault]]\n{body}checked = {datetime.date.today()}\n"
