"""The runs that one comparison makes, and the conclusion that it draws from them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

import torch
from torch import nn

from devicesafe._core import trees
from devicesafe._core.compat import arithmetic
from devicesafe._core.context import RunContext
from devicesafe._core.errors import DeviceSafeError, InputError, log_swallowed
from devicesafe._core.placement import CPU, fits, host_copy
from devicesafe._core.reports.data import Finding, TensorRow
from devicesafe._core.reports.report import Report
from devicesafe._core.run import BlockAudit, Run
from devicesafe._core.terminal import ProgressLine
from devicesafe._core.text import brief, dtype_name, first_few, percent
from devicesafe._tools.compare import ablations, differences, rounding, training
from devicesafe._tools.compare.ablations import Switch
from devicesafe._tools.compare.trial import Args, Kwargs, Settings, Subject, TrialResult
from devicesafe._verify import tolerance


class Comparison:
    def __init__(self, subject: Subject, settings: Settings, report: Report, progress: ProgressLine) -> None:
        self.subject, self.settings, self.report, self.progress = subject, settings, report, progress
        self.reference = Settings(CPU, torch.float64)
        self._sent = ablations.SentValues()
        self.eager = dataclasses.replace(settings, compile=None)
        own = (t.dtype for t in (*subject.model.parameters(), *trees.tensors((subject.args, subject.kwargs))))
        own_dtype = max((d for d in own if d.is_floating_point), key=tolerance.epsilon, default=torch.float32)
        self.dtype = settings.dtype or (own_dtype if fits(own_dtype, settings.device) else torch.float32)
        if settings.dtype is None and not fits(own_dtype, settings.device):
            self.settings = dataclasses.replace(settings, dtype=self.dtype)
            self.eager = dataclasses.replace(self.settings, compile=None)
        self.coarsest = max(self.dtype, settings.autocast or self.dtype, key=tolerance.epsilon)
        self.eps = tolerance.epsilon(self.coarsest)

    def run(self, context: RunContext) -> None:
        report, subject = self.report, self.subject
        self.expected = expected = self._reference()
        has_reference = not expected.drew_random and self._sent.device is None
        if expected.drew_random:
            self._leave_out("The model draws random numbers even in eval mode, so only its ops were checked.")
        elif self._sent.device is not None:  # perturbed values would follow them there
            self._leave_out(
                f"The model itself moves values to {self._sent.device.type}, so it has no reference on the CPU, and "
                "only its ops were checked."
            )
        self.progress("running on the device")
        names = ablations.OpNames()
        subject.run(self.eager, lambda _: names.active())
        eager = subject.run(self.eager)
        run = eager if self.settings.compile is None else self._compiled()
        self.error = differences.overall(run, expected)
        switches = ablations.switches(self.settings, self.dtype, names.names) if has_reference else []
        tried = {switch.name: (switch, self._error_with(switch)) for switch in switches}
        # TF32 counts as the precision of this run only if switching it off shows that it is in use.
        has_tf32 = any(switch.is_tf32 and error != self.error for switch, error in tried.values())
        if has_tf32:
            is_bf16 = self.settings.device.type == "cpu" and arithmetic.matmul_mode("cpu") == "bf16"
            self.eps = max(self.eps, tolerance.epsilon(torch.bfloat16) if is_bf16 else tolerance.TF32_EPS)
        self.progress("checking each op")
        kind = "cuda" if has_tf32 and self.settings.device.type != "cpu" else None
        audit = BlockAudit(device_type=self.settings.device.type, tf32_device=kind, is_logged=False)
        # With the model's own dropout, since kernels that draw are not those that do not.
        in_its_own_mode = dataclasses.replace(subject, without_dropout=False)
        in_its_own_mode.run(
            self.eager, lambda model: Run(context, "audit", "audit", model=model, audit=audit).around_block(report)
        )
        if subject.without_dropout and self._sent.device is None:
            self._judge_training_mode()
        if not has_reference:
            return
        if (finding := training.judge_reference_paths(subject, self.reference, expected)) is not None:
            report.findings.append(finding)
        self.progress("measuring what rounding can do")
        try:
            allowed = self._allowances(subject, expected)
        except training.REFUSALS as error:
            self._leave_out(
                f"The model refuses values that rounding has moved ({brief(error)}), so only its ops were checked."
            )
            return
        rows = report.details["tensors"] = differences.rows(run, expected, allowed)
        report.details["layers"] = differences.layers(eager, expected)
        wrong = [row for row in rows if row["verdict"] == "fault"]
        more = [ablations.without_op(self.settings, op) for op in dict.fromkeys(f.op for f in report.faults) if op]
        if wrong and not more and self.settings.device.type != "cpu":
            more.append(ablations.without_device(self.settings))
        self._rank([*((switch, self._error_with(switch)) for switch in more), *tried.values()])
        is_miscompiled = run is not eager and not _faults(differences.rows(eager, expected, allowed))
        self._conclude(rows, wrong, is_miscompiled)
        self._flag_weak_inputs(rows)

    def _leave_out(self, what: str) -> None:
        self.report.unchecked.append(what)
        self.report.caveats.append(what)

    def _reference(self) -> TrialResult:
        self.progress("running in float64")
        try:
            expected = self.subject.run(self.reference, lambda _: self._sent.active())
        except DeviceSafeError:
            raise
        except Exception as error:
            if not self.reference.contexts:  # the model may mix float32 values of its own with ours
                self.reference = Settings(CPU, torch.float64, contexts=(ablations.Float64Operands().active,))
                return self._reference()
            self.subject.run(self.eager)  # if it fails there too, that is the error to show
            raise InputError(f"compare: the model does not run in float64 on the CPU ({brief(error)}).") from error
        if not expected.outputs:
            raise InputError("compare: the model's output holds no tensor.")
        if expected.drew_random:
            self.subject.without_dropout = True
            self.report.notes.append(
                "The model draws random numbers, so its tensors were compared in eval mode, apart from its norms. "
                "Its ops were checked in its own mode."
            )
            expected = self.subject.run(self.reference)
        return expected

    def _judge_training_mode(self) -> None:
        if self.settings.compile is None and self.settings.device.type == "cpu":
            return  # it would be its own control
        if self.eps > tolerance.epsilon(torch.float32):
            self.report.unchecked.append(
                "Whether backward uses the random draws of forward was not checked: that takes float32 without TF32."
            )
            return
        self.progress("checking the gradient in training mode")
        subject = dataclasses.replace(self.subject, without_dropout=False)
        try:
            finding = training.judge_gradient_with_draws(subject, self.settings)
        except training.RefusedWeightsError as error:
            self.report.unchecked.append(
                "Whether backward uses the random draws of forward was not checked: that takes slightly other "
                f"weights, which the model refuses ({error})."
            )
            return
        if finding is not None:
            self.report.findings.append(finding)

    def _compiled(self) -> TrialResult:
        self.progress("compiling")
        run = self.subject.run(self.settings)
        if not run.graphs:
            self._leave_out("torch.compile made no graph of this model, so no compiled code was checked.")
        return run

    def _allowances(self, subject: Subject, expected: TrialResult) -> dict[str, float]:
        # Under TF32, values that float32 holds exactly are rounded too; bfloat16 stands in for its few digits.
        is_tf32 = self.eps > tolerance.epsilon(self.coarsest)
        return rounding.allowances(
            subject, self.reference, expected, torch.bfloat16 if is_tf32 else self.coarsest, self.eps
        )

    def _error_with(self, switch: Switch) -> float:
        self.progress(f"trying without {switch.name}")
        try:
            return differences.overall(self.subject.run(switch.settings), self.expected)
        except Exception as error:
            log_swallowed(error)
            self.report.unchecked.append(f"The experiment without {switch.name} failed ({brief(error)}).")
            return self.error

    def _rank(self, tried: list[tuple[Switch, float]]) -> None:
        """Keep causes that remove a fifth of the error. Of those that remove nearly all, the most specific leads."""
        real = [(switch, error) for switch, error in tried if error < 0.8 * self.error]
        real.sort(key=lambda pair: max(pair[1], 0.1 * min(self.error, 1.0)))
        self.report.details["causes"] = [{"name": s.name, "error_without": e, "line": s.line} for s, e in real]

    def _conclude(self, rows: list[TensorRow], wrong: list[TensorRow], is_miscompiled: bool) -> None:
        report = self.report
        judged = [row for row in rows if row["verdict"] != "unchecked"]
        report.checked = len(judged)
        if not judged:
            return
        row = max(wrong or judged, key=lambda row: row["error"] / (row["allowed"] or 1e-300) if wrong else row["error"])
        row = next((each for each in wrong if each["name"] in self.expected.outputs), row)
        cause, remedy = "unknown" if wrong else f"{dtype_name(self.coarsest)} rounding", None
        if report.causes:
            cause, remedy = report.causes[0]["name"], report.causes[0]["line"]
        figures = f"{row['name']} is {percent(row['error'])} off float64, where the limit is {percent(row['allowed'])}"
        where = row["name"]
        if wrong and is_miscompiled:
            where, cause = self._smallest_miscompiled(self.subject, "") or "(model)", "compilation"
            part = "model" if where == "(model)" else f"model.get_submodule({where!r})"
            remedy = f"part = {part}; part.forward = torch.compiler.disable(part.forward)"
            message = f"The compiled model is wrong, and the eager one is right: {figures}. The smallest module that"
            message += f" differs from eager is {where}."
        elif wrong:
            message = f"{len(wrong)} of {len(rows)} tensors differ by more than rounding: {figures}. Cause: {cause}."
        elif report.faults:
            return
        else:
            message = f"The difference is expected: at worst, {figures}. Its biggest cause is {cause}."
        phase = "backward" if row["name"] in self.expected.gradients else "forward"
        finding = Finding("fault" if wrong else "expected", message, None, where, phase, None, cause, row["error"])
        report.findings.append(dataclasses.replace(finding, allowed=row["allowed"], remedy=remedy))

    def _smallest_miscompiled(self, subject: Subject, path: str) -> str:
        """Go down into the first child that is also wrong when it is compiled alone, on the inputs that it gets."""
        for name, part in _parts(subject, self.eager):
            inner = f"{path}.{name}".lstrip(".")
            self.progress(f"compiling {inner} alone")
            with contextlib.suppress(TypeError, *training.REFUSALS):  # a part that cannot run alone cannot be blamed
                expected = part.run(self.reference)
                if _faults(differences.rows(part.run(self.settings), expected, self._allowances(part, expected))):
                    return self._smallest_miscompiled(part, inner)
        return path

    def _flag_weak_inputs(self, rows: list[TensorRow]) -> None:
        report, subject = self.report, self.subject
        if names := [row["name"] for row in rows if row["verdict"] == "unchecked"]:
            report.unchecked.append(
                f"{len(names)} of {len(rows)} tensors are zero, not finite, or so sensitive to rounding that a wrong "
                f"value could pass: {first_few(names, 6)}."
            )
        inputs = trees.named_tensors(subject.args, "input") | trees.named_tensors(subject.kwargs, "input")
        floats = {name: tensor for name, tensor in inputs.items() if tensor.is_floating_point() and tensor.numel() > 1}
        main = dict(list((floats or inputs).items())[:1])
        weak = [
            f"{name} holds one value throughout" for name, t in main.items() if t.numel() > 1 and len(t.unique()) == 1
        ]
        weak += [f"{name} holds NaN" for name, tensor in floats.items() if tensor.isnan().any()]
        outputs = {name: t for name, t in self.expected.outputs.items() if t.is_floating_point() and t.numel()}
        for name, tensor in list(outputs.items())[:1]:
            largest = float(tensor.abs().max())
            if 0 < largest < 1e-6:
                report.notes.append(
                    f"{name} is tiny (up to {largest:.1e}): any absolute tolerance would pass it unseen."
                )
            is_batch = tensor.dim() > 1 and len(tensor) > 1
            if is_batch and not weak and differences.relative(tensor, tensor[:1].expand_as(tensor)) < 100 * 2.0**-23:
                weak.append(f"{name} is the same for every sample, so it hardly depends on the input")
        caveats = [f"This comparison means little: {why}. Use real data and trained weights." for why in weak]
        report.unchecked += caveats
        report.caveats += caveats


def _faults(rows: list[TensorRow]) -> bool:
    return any(row["verdict"] == "fault" for row in rows)


def _parts(subject: Subject, settings: Settings) -> list[tuple[str, Subject]]:
    """List the outermost submodules that get called, each with the arguments of its first call; the smallest first."""
    calls: dict[str, tuple[Args, Kwargs]] = {}

    def listening(model: nn.Module) -> contextlib.AbstractContextManager[None]:
        def hook(name: str) -> Callable[..., None]:
            def record(module: nn.Module, args: Args, kwargs: Kwargs) -> None:
                if not any(name == outer or name.startswith(f"{outer}.") for outer in calls):
                    calls[name] = trees.map_tensors(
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
