"""`compare()`: is a model's difference from float64 expected, and what is its biggest cause?"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from devicesafe import _compat, _config, _trees
from devicesafe._api.audit import auditing
from devicesafe._catalog import host
from devicesafe._compare import ablations, differences
from devicesafe._compare.ablations import Switch
from devicesafe._compare.trial import Outcome, Settings, Subject
from devicesafe._compat import compiler, tf32
from devicesafe._context import Scope
from devicesafe._errors import DeviceSafeError, InputError, brief
from devicesafe._placement import CPU, as_device, available_device_types, fits, host_copy
from devicesafe._progress import Progress
from devicesafe._reports.data import Finding, Report
from devicesafe._verify import verdict


def compare(
    model: Callable[..., Any],
    args: Any,
    device: torch.device | str = "cuda",
    dtype: torch.dtype | None = None,
    compile: bool | str | Callable[..., Any] | Mapping[str, Any] = False,
    loss: Callable[[Any], Tensor] | None = None,
    *,
    autocast: torch.dtype | None = None,
    config: _config.Config | None = None,
) -> Report:
    """Run copies of `model` on `device` and in float64 on the CPU, and judge every output and gradient.

    >>> report = compare(nn.Linear(16, 4), torch.randn(8, 16), device="cpu", dtype=torch.bfloat16)
    >>> report.ok, report.causes[0]["line"]
    (True, 'model.float()')

    `args` is the one argument, a tuple of them, or a dict of keywords. `dtype` casts the model and the inputs;
    `autocast`, or an autocast block around the call, leaves them as they are. `compile` is True, a backend, or
    torch.compile's keywords. `loss` takes the output; without one, the outputs get a fixed random gradient.

    A difference is a fault if an op fails an `audit`, or if it is over three times what shaking every op of the float64
    run by its rounding error does. It costs about ten runs, up to five of them in float64 on the CPU. With
    `compile`, it clears torch.compile's caches.
    """
    target = as_device(device, "compare")
    _validate(model, target, dtype, autocast)
    options = _compile_options(model, compile)
    module = compiler.uncompiled(model) if isinstance(model, nn.Module) else _Function(model)
    given: Any = (
        (args, {}) if type(args) in (tuple, list) else ((), dict(args)) if isinstance(args, Mapping) else ((args,), {})
    )
    settings = Settings(target, dtype, autocast or _compat.autocast_dtype(target.type), options)
    words = [host.current(target).label, dtype, settings.autocast and f"autocast to {settings.autocast}"]
    words += ["compiled" if options is not None else None, f"torch {torch.__version__}"]
    how = ", ".join(str(word) for word in words if word).replace("torch.", "")
    report = Report("compare", f"{type(module).__name__} on {how}")
    if _config.switch() is False:
        report.unchecked.append("DEVICESAFE=0 is set, so nothing was checked.")
        return report
    with Progress("comparing") as progress:
        subject = Subject(module, tuple(given[0]), given[1], loss)
        _Comparison(subject, settings, report, progress).run(Scope(_config.resolve(config, {})))
    return report


def _validate(model: Any, device: torch.device, dtype: Any, autocast: Any) -> None:
    if not callable(model):
        raise InputError(f"compare needs a torch.nn.Module or a function, not {type(model).__name__}.")
    if device.type not in (*available_device_types(), "xla", "lazy"):
        raise InputError(
            f"compare: this machine has no {device.type}. Choose from: {', '.join(available_device_types())}."
        )
    for name, value in (("dtype", dtype), ("autocast", autocast)):
        if value is not None and not (
            isinstance(value, torch.dtype) and value.is_floating_point and fits(value, device)
        ):
            raise InputError(f"compare: {name}={value!r} is not valid. Give a floating dtype that {device.type} has.")


def _compile_options(model: Any, compile: Any) -> dict[str, Any] | None:
    if isinstance(compile, Mapping):
        return dict(compile)
    if not isinstance(compile, bool):
        return None if compile is None else {"backend": compile}
    if compiler.uncompiled(model) is not model:
        return {"backend": compiler.backend_of(model) or "inductor"}
    return {} if compile else None


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _Comparison:
    def __init__(self, subject: Subject, settings: Settings, report: Report, progress: Progress) -> None:
        self.subject, self.settings, self.report, self.progress = subject, settings, report, progress
        self.reference = Settings(CPU, torch.float64)
        self.eager = dataclasses.replace(settings, compile=None)
        own = (t.dtype for t in (*subject.model.parameters(), *_trees.tensors((subject.args, subject.kwargs))))
        own_dtype = max((d for d in own if d.is_floating_point), key=verdict.epsilon, default=torch.float32)
        self.dtype = settings.dtype or (own_dtype if fits(own_dtype, settings.device) else torch.float32)
        if settings.dtype is None and not fits(own_dtype, settings.device):
            self.settings = dataclasses.replace(settings, dtype=self.dtype)
            self.eager = dataclasses.replace(self.settings, compile=None)
        self.coarsest = max(self.dtype, settings.autocast or self.dtype, key=verdict.epsilon)
        self.eps = verdict.epsilon(self.coarsest)

    def run(self, scope: Scope) -> None:
        report, subject = self.report, self.subject
        self.right = right = self._reference()
        if right.drew_random:
            report.unchecked.append("The model draws random numbers even in eval mode, so only its ops were checked.")
        self.progress("running on the device")
        names = ablations.OpNames()
        subject.run(self.eager, lambda _: names.active())
        eager = subject.run(self.eager)
        run = eager if self.settings.compile is None else self._compiled()
        self.error = differences.overall(run, right)
        switches = [] if right.drew_random else ablations.switches(self.settings, self.dtype, names.names)
        tried = {switch.name: (switch, self._error_with(switch)) for switch in switches}
        # TF32 counts as the precision of this run only if switching it off shows that it is in use.
        has_tf32 = any(switch.is_tf32 and error != self.error for switch, error in tried.values())
        if has_tf32:
            is_bf16 = self.settings.device.type == "cpu" and tf32.matmul_mode("cpu") == "bf16"
            self.eps = max(self.eps, verdict.epsilon(torch.bfloat16) if is_bf16 else verdict.TF32_EPS)
        self.progress("checking each op")
        kind = "cuda" if has_tf32 and self.settings.device.type != "cpu" else None
        subject.run(self.eager, lambda model: auditing(report, scope, model, kind))
        if right.drew_random:
            return
        self.progress("measuring what rounding can do")
        allowed = self._allowances(subject, right)
        rows = report.details["tensors"] = differences.rows(run, right, allowed)
        report.details["layers"] = differences.layers(eager, right)
        wrong = [row for row in rows if row["verdict"] == "fault"]
        more = [ablations.without_op(self.settings, op) for op in dict.fromkeys(str(f.op) for f in report.faults)]
        if wrong and not more and self.settings.device.type != "cpu":
            more.append(ablations.without_device(self.settings))
        self._rank([*((switch, self._error_with(switch)) for switch in more), *tried.values()])
        is_miscompiled = run is not eager and not _faults(differences.rows(eager, right, allowed))
        self._conclude(rows, wrong, is_miscompiled)
        self._flag_weak_inputs(rows)

    def _reference(self) -> Outcome:
        self.progress("running in float64")
        try:
            right = self.subject.run(self.reference)
        except DeviceSafeError:
            raise
        except Exception as error:
            self.subject.run(self.eager)  # if it fails there too, that is the error to show
            raise InputError(f"compare: the model does not run in float64 on the CPU ({brief(error)}).") from error
        if not right.outputs:
            raise InputError("compare: the model's output holds no tensor.")
        if right.drew_random:
            self.subject.without_dropout = True
            self.report.notes.append("The model draws random numbers, so it ran in eval mode, apart from its norms.")
            right = self.subject.run(self.reference)
        return right

    def _compiled(self) -> Outcome:
        self.progress("compiling")
        run = self.subject.run(self.settings)
        if not run.graphs:
            self.report.unchecked.append("torch.compile made no graph of this model, so no compiled code was checked.")
        return run

    def _allowances(self, subject: Subject, right: Outcome) -> dict[str, float]:
        # Under TF32, values that float32 holds exactly are rounded too; bfloat16 stands in for its few digits.
        is_tf32 = self.eps > verdict.epsilon(self.coarsest)
        return differences.allowances(
            subject, self.reference, right, torch.bfloat16 if is_tf32 else self.coarsest, self.eps
        )

    def _error_with(self, switch: Switch) -> float:
        self.progress(f"trying without {switch.name}")
        try:
            return differences.overall(self.subject.run(switch.settings), self.right)
        except Exception as error:
            self.report.unchecked.append(f"The experiment without {switch.name} failed ({brief(error)}).")
            return self.error

    def _rank(self, tried: list[tuple[Switch, float]]) -> None:
        """A cause must remove a fifth of the error. Of those that remove nearly all, the most specific is first."""
        real = [(switch, error) for switch, error in tried if error < 0.8 * self.error]
        real.sort(key=lambda pair: max(pair[1], 0.1 * min(self.error, 1.0)))
        self.report.details["causes"] = [{"name": s.name, "error_without": e, "line": s.line} for s, e in real]

    def _conclude(self, rows: list[dict[str, Any]], wrong: list[dict[str, Any]], is_miscompiled: bool) -> None:
        report = self.report
        judged = [row for row in rows if row["verdict"] != "unchecked"]
        report.checked = len(judged)
        if not judged:
            return
        row = max(wrong or judged, key=lambda row: row["error"] / (row["allowed"] or 1e-300) if wrong else row["error"])
        row = next((each for each in wrong if each["name"] in self.right.outputs), row)
        rounding = f"{str(self.coarsest).removeprefix('torch.')} rounding"
        top = report.causes[0] if report.causes else {"name": "unknown" if wrong else rounding, "line": None}
        figures = f"{row['name']} is {row['error']:.1e} from float64, where rounding explains {row['allowed']:.1e}"
        where, cause = row["name"], top["name"]
        if wrong and is_miscompiled:
            where, cause = self._smallest_miscompiled(self.subject, "") or "(model)", "compilation"
            part = "model" if where == "(model)" else f"model.get_submodule({where!r})"
            top = {"line": f"part = {part}; part.forward = torch.compiler.disable(part.forward)"}
            message = f"The compiled model is wrong, and the eager one is right: {figures}. The smallest module that"
            message += f" differs from eager is {where}."
        elif wrong:
            message = f"{len(wrong)} of {len(rows)} tensors differ by more than rounding: {figures}. Cause: {cause}."
        elif report.faults:
            return
        else:
            message = f"The difference is expected: at worst, {figures}. Its biggest cause is {cause}."
        phase = "forward" if row["name"] in self.right.outputs else "backward"
        finding = Finding("fault" if wrong else "expected", message, None, where, phase, None, cause, row["error"])
        report.findings.append(dataclasses.replace(finding, allowed=row["allowed"], remedy=top["line"]))

    def _smallest_miscompiled(self, subject: Subject, path: str) -> str:
        """Go down into the first child that is also wrong when it is compiled alone, on the inputs that it gets."""
        for name, part in _parts(subject, self.eager):
            inner = f"{path}.{name}".lstrip(".")
            self.progress(f"compiling {inner} alone")
            with contextlib.suppress(Exception):  # a part that cannot run alone cannot be blamed
                right = part.run(self.reference)
                if _faults(differences.rows(part.run(self.settings), right, self._allowances(part, right))):
                    return self._smallest_miscompiled(part, inner)
        return path

    def _flag_weak_inputs(self, rows: list[dict[str, Any]]) -> None:
        report, subject = self.report, self.subject
        if names := [row["name"] for row in rows if row["verdict"] == "unchecked"]:
            shown = ", ".join(names[:6]) + (f", and {len(names) - 6} more" if len(names) > 6 else "")
            report.unchecked.append(
                f"{len(names)} of {len(rows)} tensors are zero, not finite, or so sensitive to rounding that a wrong "
                f"value could pass: {shown}."
            )
        inputs = _trees.named_tensors(subject.args, "input") | _trees.named_tensors(subject.kwargs, "input")
        floats = {name: tensor for name, tensor in inputs.items() if tensor.is_floating_point() and tensor.numel() > 1}
        main = dict(list((floats or inputs).items())[:1])
        weak = [
            f"{name} holds one value throughout" for name, t in main.items() if t.numel() > 1 and len(t.unique()) == 1
        ]
        weak += [f"{name} holds NaN" for name, tensor in floats.items() if tensor.isnan().any()]
        outputs = {name: t for name, t in self.right.outputs.items() if t.is_floating_point() and t.numel()}
        for name, tensor in list(outputs.items())[:1]:
            largest = float(tensor.abs().max())
            if 0 < largest < 1e-6:
                report.notes.append(
                    f"{name} is tiny (up to {largest:.1e}): any absolute tolerance would pass it unseen."
                )
            is_batch = tensor.dim() > 1 and len(tensor) > 1
            if is_batch and not weak and differences.relative(tensor, tensor[:1].expand_as(tensor)) < 100 * 2.0**-23:
                weak.append(f"{name} is the same for every sample, so it hardly depends on the input")
        report.unchecked += [f"This comparison means little: {why}. Use real data and trained weights." for why in weak]


def _faults(rows: list[dict[str, Any]]) -> bool:
    return any(row["verdict"] == "fault" for row in rows)


def _parts(subject: Subject, settings: Settings) -> list[tuple[str, Subject]]:
    """The outermost submodules that get called, each with the arguments of its first call; the smallest first."""
    calls: dict[str, tuple[Any, Any]] = {}

    def listening(model: nn.Module) -> contextlib.AbstractContextManager[None]:
        def hook(name: str) -> Callable[..., None]:
            def record(module: nn.Module, args: Any, kwargs: Any) -> None:
                if not any(name == outer or name.startswith(f"{outer}.") for outer in calls):
                    calls[name] = _trees.map_tensors(
                        (args, kwargs), lambda t: host_copy(t).requires_grad_(t.requires_grad)
                    )

            return record

        for name, module in list(model.named_modules())[1:]:
            module.register_forward_pre_hook(hook(name), with_kwargs=True)
        return contextlib.nullcontext()

    subject.run(settings, listening)
    model = subject.copy_of_model(Settings(CPU))
    parts = [(name, Subject(model.get_submodule(name), *call)) for name, call in calls.items()]
    # torch's own leaf layers are seldom to blame, and each costs a compilation.
    return sorted(
        parts,
        key=lambda part: type(part[1].model).__module__.startswith("torch.nn") and not list(part[1].model.children()),
    )
