"""Judging one call's results against a reference on that call's own inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from devicesafe import _compat
from devicesafe._compat import tf32
from devicesafe._dispatch import references
from devicesafe._dispatch.call import Call, leaves
from devicesafe._errors import brief
from devicesafe._verify import comparison_rules, verdict
from devicesafe._verify.verdict import Verdict

# The kernels want these in float32, whatever the dtype of the rest; and a step count is exact.
_FLOAT32_ARGUMENTS = ("grad_scale", "found_inf", "inv_scale", "state_steps")
_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "linear", "_addmm_activation", "attention")
_CONVOLUTIONS = ("convolution", "_cudnn_rnn", "mkldnn_rnn_layer")
_ELEMENTWISE = ("aten::_foreach_", "aten::_fused_adam", "aten::_fused_sgd", "aten::_fused_adagrad")
_WIDE = {False: torch.float64, True: torch.complex128}


def results(call: Call, returned: Any) -> list[Any]:
    """All that a call produced: its results, then the arguments that it wrote to and did not return."""
    found = [item for item in leaves(returned) if returned is not None]
    return found + [tensor for tensor in call.written if not any(tensor is item for item in found)]


def reduced_mode(call: Call, device_type: str | None = None) -> str | None:
    """ "tf32" or "bf16" if the settings let this call round its float32 inputs to that."""
    short = call.name.removeprefix("aten::").removesuffix("_").removesuffix("_backward")
    if short in _CONVOLUTIONS:
        return tf32.conv_mode(device_type or call.device.type)
    return tf32.matmul_mode(device_type or call.device.type) if short in _MATMULS or "attention" in short else None


def judge(call: Call, found: list[Any], *, trust_cpu: bool = False, reduced: str | None = None) -> Verdict:
    """The verdict on `found`, the `results` of a call. Both are CPU copies; `call` holds the inputs as they were.

    With `trust_cpu`, a result that the CPU's kernel shares in the same dtype passes. `reduced` is the call's
    `reduced_mode`.
    """
    if call.name in comparison_rules.OPAQUE:
        return Verdict("unchecked", note="it reads state in the device's own layout")
    with exact_cpu(), torch.no_grad():
        if call.is_random:
            return comparison_rules.judge_random(call, found)
        try:
            outcome = _Judge(call, found, reduced).run(trust_cpu)
        except _NoReference as error:
            return Verdict("unchecked", note=f"the CPU has no reference for it ({error})")
        if outcome.is_bad and (reason := comparison_rules.is_undefined(call)):
            return Verdict("unchecked", note=reason)
        return outcome


@contextlib.contextmanager
def exact_cpu() -> Iterator[None]:
    """Keep the user's autocast and matmul settings away from references."""
    undo = tf32.hold_matmul() if tf32.matmul_mode("cpu") else []
    try:
        with _compat.no_autocast():
            yield
    finally:
        for step in undo:
            step()


class _NoReference(Exception):
    pass


def _is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


class _Judge:
    def __init__(self, call: Call, found: list[Any], reduced: str | None) -> None:
        self.call, self.found = call, found
        self.exempt = {id(t) for t in leaves([call[name] for name in _FLOAT32_ARGUMENTS])}
        self.reduced_eps = {None: 0.0, "tf32": verdict.TF32_EPS, "bf16": verdict.epsilon(torch.bfloat16)}[reduced]
        inputs = [t for t in call.tensors if _is_inexact(t) and id(t) not in self.exempt]
        self.coarsest = max((t.dtype for t in inputs), key=verdict.epsilon, default=torch.float64)
        self.generator = torch.Generator().manual_seed(0)
        self.shaken: list[list[Any]] = []
        self._same: list[Any] | None = None
        self._wide: list[Any] | None = None

    def run(self, trust_cpu: bool) -> Verdict:
        call = self.call
        own_dtype = call.name in comparison_rules.OWN_DTYPE or not any(map(_is_inexact, self.found))
        quick = own_dtype or (trust_cpu and call.name not in references.OWN)
        verdicts = []
        for position, found in enumerate(self.found):
            is_result = position < len(self.found) - len(self._hidden_writes())
            if found is None or (is_result and not comparison_rules.is_compared(call, position)):
                continue
            right = (self.same_dtype() if quick or not _is_inexact(found) else self.wide())[position]
            if right is None:
                continue
            if (
                not is_result
                and "cudnn" in call.name
                and torch.equal(found, self._hidden_writes()[position - len(self.found)])
            ):
                verdicts.append(Verdict("unchecked", note="no update of its running statistics could be seen"))
            elif not _is_inexact(found):
                verdicts.append(self._exactly(position, right))
            elif found.numel() or right.numel():
                verdicts.append(self._closely(position, right, quick))
        return verdict.worst(verdicts) if verdicts or not self.found else Verdict("ok", trivial=True)

    def _hidden_writes(self) -> list[Tensor]:
        return [] if self.call.info.written else self.call.written

    def _exactly(self, position: int, right: Any) -> Verdict:
        found = self.found[position]
        if not isinstance(found, Tensor):
            return Verdict("ok", trivial=True) if found == right else verdict.wrong("its answer is not the CPU's")
        if found.shape != right.shape:
            return _misshapen(found, right)
        if torch.equal(found, right.to(found.dtype)):
            return Verdict("ok", trivial=not right.any())
        if comparison_rules.is_a_tie(self.call, position, self.found, self.same_dtype()):
            return Verdict("ok")
        flushed = self._reference(self.call.map(_flushed))[position]
        if flushed.shape == found.shape and torch.equal(found, flushed):
            return Verdict("ok")
        return verdict.wrong(f"{int((found != right).sum())} of {found.numel()} exact values differ from the CPU's")

    def _closely(self, position: int, right: Tensor, quick: bool) -> Verdict:
        call = self.call
        found, right = comparison_rules.in_order(call, self.found[position]), comparison_rules.in_order(call, right)
        eps = max(self._eps(found.dtype), self._eps(self.coarsest))
        pointwise = call.info.is_pointwise or (call.name.startswith(_ELEMENTWISE) and "norm" not in call.name)
        allowed = verdict.limit(eps, 1 if pointwise else max(2, *(t.numel() for t in (found, *call.tensors))))
        if found.shape != right.shape:
            if found.numel() != right.numel() or call.name not in references.OWN:
                return _misshapen(found, right)
            found = found.reshape(right.shape)
        if self._did_nothing(position, right):
            return verdict.wrong("it left the tensor that it should update unchanged")
        if verdict.is_close(found, right, eps * min(allowed / 10, 16)):
            return Verdict("ok", 0.0, allowed, trivial=not right.any())
        if call.name in comparison_rules.OWN_DTYPE:
            if call.name == "aten::histc":  # a value on a bin's edge may fall either way
                return Verdict("unchecked", note="its bins differ from the CPU's, which rounding at an edge can cause")
            return verdict.measure(found, right, [right], eps, allowed)
        right = comparison_rules.in_order(call, self.wide()[position]) if quick else right
        if found.shape != right.shape:
            return Verdict("unchecked", note="its result has another shape in float64")
        for shakes in (1 if found.numel() >= 1024 else 4, 8 if found.numel() < 1 << 18 else 3):
            while len(self.shaken) < shakes:
                self.shaken.append(self._float64(shake=True))
            others = [comparison_rules.in_order(call, run[position]) for run in self.shaken]
            outcome = verdict.measure(
                found, right, [o for o in others if o.shape == right.shape] or [right], eps, allowed
            )
            if not outcome.is_bad:
                break
        return outcome

    def _did_nothing(self, position: int, right: Tensor) -> bool:
        """An update by a small step is lost in the rounding of the sum, so a missing one is looked for apart."""
        written = self.call.written
        index = position - (len(self.found) - len(written))
        if not self.call.info.written or self.call.info.outs or not 0 <= index < len(written):
            return False
        before, found = written[index], self.found[position]
        if before.shape != found.shape or found.is_complex() or not torch.equal(before, found):
            return False
        step = (right - before).abs() - torch.finfo(found.dtype).tiny
        return bool((step > 8 * verdict.epsilon(found.dtype) * before.abs()).float().mean() > 0.25)

    def _eps(self, dtype: torch.dtype) -> float:
        return max(verdict.epsilon(dtype), self.reduced_eps if dtype == torch.float32 else 0.0)

    def same_dtype(self) -> list[Any]:
        if self._same is None:
            written = set(map(id, self.call.written))
            try:
                self._same = self._reference(self.call.map(lambda t: t.clone() if id(t) in written else t))
            except _NoReference:  # the CPU lacks many 16-bit kernels
                self._same = self.wide()
        return self._same

    def wide(self) -> list[Any]:
        if self._wide is None:
            self._wide = self._float64(shake=False)
        return self._wide

    def _float64(self, shake: bool) -> list[Any]:
        def widen(tensor: Tensor) -> Tensor:
            if not _is_inexact(tensor) or id(tensor) in self.exempt:
                return tensor.clone()
            # Contiguous, since a fault in the CPU's own kernel may depend on the strides.
            wide = tensor.to(_WIDE[tensor.is_complex()], copy=True, memory_format=torch.contiguous_format)
            if shake:
                signs = torch.empty(tensor.shape, dtype=torch.int8).random_(2, generator=self.generator)
                wide.addcmul_(wide, signs.mul_(2).sub_(1), value=self._eps(tensor.dtype))
            return wide

        call = self.call.map(widen)
        changes: dict[str, Any] = {
            name: _WIDE[value.is_complex]
            for name, value in call.arguments.items()
            if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex)
        }
        if call["half_to_float"]:
            changes["half_to_float"] = False
        return self._reference(call.replace(**changes), self._rounded if shake else None)

    def _rounded(self, tensor: Tensor) -> Tensor:
        """Round to the op's dtype, and let gradients through as if nothing had happened."""
        return tensor + (tensor.detach().to(self.coarsest).to(tensor.dtype) - tensor.detach())

    def _reference(self, call: Call, rounded: Any = None) -> list[Any]:
        try:
            returned = references.run(call, rounded) if rounded else references.run(call)
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            raise _NoReference(brief(error)[:120]) from None
        right = results(call, returned)
        # Our own references leave out the saved state at the end of the op's results.
        split = len(right) - len(self._hidden_writes())
        return [*right[:split], *[None] * (len(self.found) - len(right)), *right[split:]]


def _flushed(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor.clone()
    return tensor.masked_fill(tensor.double().abs() < torch.finfo(torch.float32).tiny, 0)


def _misshapen(found: Tensor, right: Tensor) -> Verdict:
    return verdict.wrong(f"its result has shape {list(found.shape)}, and should have {list(right.shape)}")
