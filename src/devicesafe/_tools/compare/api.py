"""`compare()`: is a model's difference from float64 expected, and what is its biggest cause?"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import nn

from devicesafe._core import configuration
from devicesafe._core.compat import arithmetic, devices, dynamo
from devicesafe._core.configuration import Config, sources
from devicesafe._core.context import RunContext
from devicesafe._core.errors import InputError
from devicesafe._core.placement import as_device, fits
from devicesafe._core.reports.report import Report
from devicesafe._core.rules import host
from devicesafe._core.terminal import ProgressLine
from devicesafe._core.text import dtype_name
from devicesafe._tools.compare.comparison import Comparison
from devicesafe._tools.compare.trial import Args, Kwargs, LossFunction, Settings, Subject

Compile = bool | str | Callable[..., object] | Mapping[str, object]

_UNUSED = dict.fromkeys(
    ("fallback", "metric_dtype", "on_fault", "audit", "audit_budget", "log_file", "checks"),
    "It reads only catalog and ignore.",
)


def compare(
    model: Callable[..., object],
    args: object,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    compile: Compile = False,
    loss: LossFunction | None = None,
    *,
    autocast: torch.dtype | None = None,
    config: Config | None = None,
) -> Report:
    """Run copies of `model` on `device` and in float64 on the CPU, and judge every output and gradient.

    >>> report = compare(nn.Linear(16, 4), torch.randn(8, 16), device="cpu", dtype=torch.bfloat16)
    >>> report.ok, report.causes[0]["line"]
    (True, 'model.float()')

    `args` is the one argument, a tuple of them, or a dict of keywords. `device` is by default this machine's
    accelerator, or else the CPU. `dtype` casts the model and the inputs; `autocast`, or an autocast block around the
    call, leaves them as they are. `compile` is True, a backend, or torch.compile's keywords. `loss` takes the output;
    without one, the outputs get a fixed random gradient.

    A difference is a fault if an op fails an `audit`, or if it is over three times what perturbing every op of the
    float64 run by its rounding error does. It costs about ten runs, up to five of them in float64 on the CPU. With
    `compile`, it clears torch.compile's caches.

    Tensors are compared with dropout off. With it on, the ops are audited, and in float32 the gradient must be the
    slope of the forward pass under the same draws. `report.unchecked` lists constant or NaN inputs, outputs that hardly
    depend on the input, and tensors that rounding alone moves by a sixth of their size.
    """
    target = as_device(devices.available_types()[-1] if device is None else device, "compare")
    _validate(model, target, dtype, autocast)
    devices.start(target.type)
    module = dynamo.uncompiled(model) if isinstance(model, nn.Module) else _Function(model)
    settings = Settings(
        target, dtype, autocast or arithmetic.autocast_dtype(target.type), _compile_options(model, compile)
    )
    report = Report("compare", f"{type(module).__name__} on {_describe(settings)}")
    if sources.is_switched_off():
        report.unchecked.append("DEVICESAFE=0 is set, so nothing was checked.")
        return report
    config = configuration.resolve(config, {})
    configuration.warn_of_unused(config, "compare()", _UNUSED)
    context = RunContext(configuration.resolve(config, {"checks": "all"}))
    if not context.can_watch_ops:
        report.unchecked += [event.message for event in context.tally.events()]
        return report
    with ProgressLine("comparing") as progress:
        Comparison(Subject(module, *_arguments(args), loss), settings, report, progress).run(context)
    return report


def _validate(model: object, device: torch.device, dtype: object, autocast: object) -> None:
    if not callable(model):
        raise InputError(f"compare needs a torch.nn.Module or a function, not {type(model).__name__}.")
    if not devices.can_be_used(device.type):
        raise InputError(
            f"compare: this machine has no {device.type}. Choose from: {', '.join(devices.available_types())}."
        )
    for name, value in (("dtype", dtype), ("autocast", autocast)):
        is_valid = isinstance(value, torch.dtype) and value.is_floating_point and fits(value, device)
        if value is not None and not is_valid:
            raise InputError(f"compare: {name}={value!r} is not valid. Give a floating dtype that {device.type} has.")


def _arguments(args: object) -> tuple[Args, Kwargs]:
    if type(args) is tuple or type(args) is list:
        return tuple(args), {}
    if isinstance(args, Mapping):
        return (), dict(args)
    return (args,), {}


def _compile_options(model: object, compile: Compile | None) -> dict[str, object] | None:
    if isinstance(compile, Mapping):
        return dict(compile)
    if not isinstance(compile, bool):
        return None if compile is None else {"backend": compile}
    if isinstance(model, nn.Module) and dynamo.uncompiled(model) is not model:
        return {"backend": dynamo.backend_of(model) or "inductor"}
    return {} if compile else None


def _describe(settings: Settings) -> str:
    words = [host.current(settings.device).label]
    if settings.dtype is not None:
        words.append(dtype_name(settings.dtype))
    if settings.autocast is not None:
        words.append(f"autocast to {dtype_name(settings.autocast)}")
    if settings.compile is not None:
        words.append("compiled")
    return ", ".join([*words, f"torch {torch.__version__}"])


class _Function(nn.Module):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.function(*args, **kwargs)
