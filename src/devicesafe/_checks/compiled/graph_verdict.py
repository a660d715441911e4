"""Judging a compiled graph against the same graph run eagerly.

The two round at other places, so only a gross difference counts, and it is no proof until it has been confirmed. In 16
bits or TF32, an eager replay in float32 shows how far rounding takes eager itself. What that leaves unexplained is
decided on the CPU in float64, where each op is also pushed by its rounding error and each tie is broken both ways.
Nothing that was pushed is ever given to the device, on which a failed assertion would end the process.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Mapping

import torch
from torch import Tensor

from devicesafe._checks.compiled import graph_sketches
from devicesafe._checks.compiled.compat.graphs import Function
from devicesafe._checks.compiled.graph_runs import Convert, GraphCall
from devicesafe._checks.compiled.graph_sketches import Sketch
from devicesafe._core.compat import arithmetic
from devicesafe._core.dispatch.call import Call, size_in_bytes, tensors_in
from devicesafe._core.dispatch.mode import OpHandler, suspended
from devicesafe._core.dispatch.retry_on_cpu import is_out_of_memory
from devicesafe._core.errors import log_swallowed
from devicesafe._core.events import Code
from devicesafe._core.op_specs import spec_of
from devicesafe._core.placement import CPU, HALVES, move
from devicesafe._core.terminal import announce
from devicesafe._core.text import brief, percent
from devicesafe._verify import tolerance
from devicesafe._verify.free_memory import free_bytes
from devicesafe._verify.perturbation import PerturbationMode
from devicesafe._verify.verdict import Gap, Verdict, unchecked

Results = dict[str, Sketch]

LEAST_FAULT, LEAST_FAULT_IN_16_BITS = 0.01, 0.1  # as shares of the tensor
MARGIN = 3.0  # times the effect of the pushes
MARGIN_OVER_EAGER = 5.0  # on an H100, healthy Inductor builds had up to five times eager's error on single tensors
HOST_SECONDS = 60.0  # that the replay of one call on the CPU may take
_FLOAT32_PUSH = 128  # roundings; a long float32 sum may be that far off
_LOST_STEP = 64  # roundings of the tensor that is updated
_NOISE = 1e-3  # of the least fault of all the results together


class _InconclusiveError(Exception):
    """Its text is the reason."""


class _Widening(OpHandler):
    """Gives each op `dtype` in place of narrower floats, and with a `device` runs it there, whatever the graph asks."""

    def __init__(self, dtype: torch.dtype, device: torch.device | None = None, deadline: float = math.inf) -> None:
        super().__init__()
        self._dtype, self._device, self._deadline = dtype, device, deadline

    def convert(self, tensor: Tensor) -> Tensor:
        return move(tensor, self._device or tensor.device, self._wider(tensor.dtype))

    def _wider(self, dtype: torch.dtype) -> torch.dtype:
        if dtype.is_floating_point and dtype.itemsize == 1:  # a cast to float8 is the model's own arithmetic
            return dtype
        return torch.promote_types(dtype, self._dtype) if dtype.is_floating_point or dtype.is_complex else dtype

    def handle(self, call: Call) -> object:
        if time.perf_counter() > self._deadline:
            raise _InconclusiveError(f"a replay in float64 on the CPU would take over {HOST_SECONDS:.0f} seconds")
        changes: dict[str, object] = {
            name: self._wider(value) for name, value in call.arguments.items() if isinstance(value, torch.dtype)
        }
        if self._device is not None and call["device"] is not None:
            changes["device"] = self._device
        result = call.map(self.convert).replace(**changes).run()
        return self.convert(result) if isinstance(result, Tensor) and not call.tensors else result


class _Pushing(PerturbationMode):
    """Also breaks ties, and marks memory that nobody has written, since compiled code is free to differ in both."""

    def handle(self, call: Call) -> object:
        result = super().handle(call)
        if "empty" in call.name:
            return result.fill_(math.nan) if isinstance(result, Tensor) and result.is_floating_point() else result
        picks = spec_of(call.op).ties is not None or (call.name.startswith("aten::") and "max_pool" in call.name)
        if picks and not call["stable"] and not call.written and len(call.tensors) == 1 and call.tensors[0].numel():
            untied = call.map(self._without_ties).run()
            for indices, others in zip(tensors_in(result), tensors_in(untied), strict=True):
                if others.dtype == torch.int64:
                    indices.copy_(others)
        return result

    def _without_ties(self, tensor: Tensor) -> Tensor:
        values = tensor.double().nan_to_num(math.nan, 1e300, -1e300)
        draws = torch.rand(values.shape, generator=self.generator, dtype=torch.float64, device=CPU)
        return values + (values.abs() + 1e-200) * draws * math.copysign(1e-12, self.size)


@dataclasses.dataclass(frozen=True)
class _Mismatch:
    name: str
    least: float  # the least distance that counts, for this tensor


class GraphCheck:
    """One check of a call's forward pass or, with the gradients that its outputs were `given`, of its backward pass."""

    def __init__(self, call: GraphCall, given: Mapping[int, Tensor] | None = None) -> None:
        self._call, self._given = call, given
        self._names = call.graph.input_names()
        kind = call.device.type
        has_convolutions = any("conv" in each.name for each in call.ops.calls)
        reduced = arithmetic.matmul_mode(kind) or (has_convolutions and arithmetic.conv_mode(kind))
        epsilons = [tolerance.epsilon(dtype) for dtype in call.possible_dtypes if dtype in HALVES]
        epsilons += [tolerance.epsilon(torch.bfloat16) if reduced == "bf16" else tolerance.TF32_EPS] if reduced else []
        self._is_coarse = bool(epsilons)
        self._eps = max(epsilons, default=tolerance.epsilon(torch.float32))
        self._share = LEAST_FAULT_IN_16_BITS if self._is_coarse else LEAST_FAULT
        self._vague: list[str] = []  # the tensors that rounding alone moves by as much as they are large

    def replay(self, function: Function, convert: Convert | None = None) -> Results:
        if self._given is not None:
            return self.named_gradients(self._call.backward(function, self._given, graph_sketches.of, convert))
        outputs, written = self._call.forward(function, convert)
        named = {f"output {position}": sketch for position, sketch in outputs.items()}
        return named | {self._name_written(position): sketch for position, sketch in written.items()}

    def named_gradients(self, gradients: Mapping[int, Sketch]) -> Results:
        return {f"the gradient of {self._names[position]}": gradients[position] for position in sorted(gradients)}

    def _name_written(self, position: int) -> str:
        return f"the new value of {self._names[position]}"

    def mismatches(self, actual: Results, expected: Results) -> list[_Mismatch]:
        """List the tensors that are grossly off, leaving out those that are not finite in `expected` either."""
        floats = [sketch for sketch in expected.values() if not sketch.is_integral]
        noise = self._share * _NOISE * math.hypot(*(sketch.size for sketch in floats))
        updates, found = self._least_of_updates(expected), []
        for name in expected | actual:
            right = expected.get(name)
            least = 0.0 if right is None else updates.get(name, self._share * right.size)
            # A gradient that should be zero, such as that of a bias in front of a norm, is the others' rounding.
            if least == 0 or self._given is not None:
                least = max(least, noise)
            if _distance(actual.get(name), right) > least + 1e-30 and not _proves_nothing(actual.get(name), right):
                found.append(_Mismatch(name, least))
        return found

    def agree(self, actual: Results, expected: Results) -> bool:
        """Return whether two runs of the same code gave the same results, NaN included."""
        counts = [
            {name: sketch.non_finite for name, sketch in each.items() if sketch.non_finite}
            for each in (actual, expected)
        ]
        return counts[0] == counts[1] and not self.mismatches(actual, expected)

    def _least_of_updates(self, expected: Results) -> dict[str, float]:
        """Judge a written input by its change, since a moving average's is too small a share of it to show."""
        found = {}
        for position in self._call.ops.written if self._given is None else ():
            new = expected[self._name_written(position)]
            change = new.distance(graph_sketches.of(self._call.tensors[position], may_hold_masks=True))
            least = max(self._share * change, _LOST_STEP * self._eps * new.size)
            found[self._name_written(position)] = min(least, self._share * new.size)
        return found

    def verdict(self, compiled: Results, eager: Results, *, trusts_eager: bool) -> Verdict:
        """Judge the compiled results. Without `trusts_eager`, eager's own error is not taken for rounding."""
        left = self.mismatches(compiled, eager)
        try:
            if left and self._is_coarse and trusts_eager:
                left = self._beyond_eagers_error(left, compiled, eager)
            if left and (verdict := self._judge_on_the_cpu(left, compiled, eager)) is not None:
                return verdict
        except _InconclusiveError as error:
            return _doubtful(left[0].name, compiled, eager, str(error))
        except Exception as error:
            # The CPU may lack an op, or refuse a pushed value such as an index.
            if not (is_out_of_memory(error) or isinstance(error, (NotImplementedError, IndexError))):
                log_swallowed(error)
            return _doubtful(left[0].name, compiled, eager, f"a more exact replay failed ({brief(error)})")
        for name, right in eager.items():
            if _proves_nothing(compiled.get(name), right):
                why = f"{name} has NaN or infinity in eager too, which proves nothing"
                return unchecked(Code.GRAPH_NOT_CHECKED, why, is_about_inputs=True)
        if len(self._vague) * 4 > len(eager):
            why = f"rounding or a tie alone moves {self._vague[0]} so far that a wrong value could pass"
            return Verdict("ok", gaps=(Gap(Code.GRAPH_NOT_CHECKED, why),))
        return Verdict("ok")

    def _beyond_eagers_error(self, left: list[_Mismatch], compiled: Results, eager: Results) -> list[_Mismatch]:
        call, widening = self._call, _Widening(torch.float32)
        narrow = size_in_bytes(tensor for tensor in call.tensors.values() if tensor.dtype in HALVES)
        if 2 * (narrow + call.bytes_for_a_replay()) > free_bytes(call.device):
            return left
        with arithmetic.exact_matmul(call.device.type), arithmetic.exact_conv(call.device.type), widening.active():
            exact = self.replay(call.graph.plain.forward, widening.convert)
        beyond = []
        for each in left:
            right = exact.get(each.name)
            allowed = MARGIN_OVER_EAGER * _distance(eager.get(each.name), right)
            off = _distance(compiled.get(each.name), right)
            if off > each.least and not off <= allowed < math.inf:
                beyond.append(each)
            elif right is not None and allowed >= right.size:
                self._vague.append(each.name)
        return beyond

    def _judge_on_the_cpu(self, left: list[_Mismatch], compiled: Results, eager: Results) -> Verdict | None:
        """Return None if float64 bears the compiled results out, or if rounding or a tie explains them."""
        announce("compiled code differs from eager code, and is replayed in float64 on the CPU")
        call, deadline = self._call, time.perf_counter() + HOST_SECONDS
        widths = [dtype.itemsize for dtype in call.ops.dtypes if dtype.is_floating_point]
        needed = (size_in_bytes(call.tensors.values()) + call.bytes_for_a_replay()) * 8 / min(widths, default=8)
        if needed > free_bytes(CPU):
            raise _InconclusiveError("the host has too little free memory for a replay in float64")
        exact, *pushed = (self._on_the_cpu(sign, deadline) for sign in (0, 1, -1))
        doubt = None
        for each in left:
            name, right = each.name, exact.get(each.name)
            allowed = max(each.least, *(MARGIN * _distance(run.get(name), right) for run in pushed))
            off, eager_off = _distance(compiled.get(name), right), _distance(eager.get(name), right)
            if off <= allowed:
                self._vague += [name] if right is not None and allowed >= right.size else []
            elif eager_off > allowed:
                doubt = doubt or _doubtful(name, compiled, eager, "neither agrees with float64")
            elif off <= MARGIN * eager_off:
                continue
            elif off == math.inf and torch.float16 in call.possible_dtypes:
                doubt = doubt or _doubtful(name, compiled, eager, "in float16, an overflow may be mere rounding")
            elif right is None or (right.size == 0 and off < math.inf):
                doubt = doubt or _doubtful(name, compiled, eager, "zeros give no scale to judge that by")
            else:
                return _fault(name, compiled.get(name), right, allowed)
        return doubt

    def _on_the_cpu(self, sign: int, deadline: float) -> Results:
        """Replay in float64. With a `sign`, push the inputs and each op's results by their rounding error."""
        widening = _Widening(torch.float64, CPU, deadline)
        dtype, push = (torch.bfloat16, self._eps) if self._is_coarse else (torch.float32, _FLOAT32_PUSH * self._eps)
        pushing = _Pushing(dtype, push, sign)

        def convert(tensor: Tensor) -> Tensor:
            with suspended(hide_ops=True):
                wide = widening.convert(tensor)
                if sign and wide is not tensor:
                    pushing.perturb(wide)
            return wide

        with widening.active(), pushing.active() if sign else contextlib.nullcontext():
            return self.replay(self._call.graph.plain.forward, convert)


def _distance(actual: Sketch | None, expected: Sketch | None) -> float:
    if expected is None:
        return 0.0 if actual is None else actual.distance(None)
    return expected.distance(actual)


def _proves_nothing(actual: Sketch | None, expected: Sketch | None) -> bool:
    if expected is None or not expected.non_finite:
        return False
    return actual is None or actual.non_finite != expected.non_finite or expected.non_finite >= expected.shape.numel()


def _describe(name: str, actual: Sketch | None, expected: Sketch | None, reference: str) -> str:
    off = _distance(actual, expected)
    if off == math.inf:
        return f"{name} has NaN, infinity or another shape where {reference} has not"
    if expected is None or expected.size == 0:
        return f"{name} is not zero, as {reference} is"
    if expected.is_integral:
        return f"{name} differs from {reference} in {round(off**2):,} of {expected.shape.numel():,} places"
    return f"{name} is {percent(off / expected.size)} off {reference}"


def _doubtful(name: str, compiled: Results, eager: Results, why: str) -> Verdict:
    difference = _describe(name, compiled.get(name), eager.get(name), "eager's")
    return Verdict("doubtful", note=f"{difference}, and {why}")


def _fault(name: str, actual: Sketch | None, right: Sketch, allowed: float) -> Verdict:
    share, limit = right.distance(actual) / (right.size or 1), allowed / (right.size or 1)
    note = _describe(name, actual, right, "float64's")
    if math.isfinite(share) and not right.is_integral:
        note += f", where the limit is {percent(limit)}"
    return Verdict("fault", share, limit, f"{note}, and eager's is right", share)
