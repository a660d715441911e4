"""Judging a compiled graph against the same graph run eagerly.

Compiled code rounds at other places, so a difference is a fault only if it is gross, and also several times what
perturbing every op of the eager run by its rounding error does.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from devicesafe._compat import arithmetic
from devicesafe._compat.graphs import CapturedGraph, Function
from devicesafe._dispatch import copies
from devicesafe._dispatch.call import Call, tensors_in
from devicesafe._dispatch.mode import OpMode, suspended
from devicesafe._events import Code
from devicesafe._ops import spec_of
from devicesafe._text import percent
from devicesafe._verify import slopes, tolerance
from devicesafe._verify.graph_runs import GraphCall, GraphResult, probe_like
from devicesafe._verify.verdict import Gap, Verdict, unchecked

MARGIN = 3.0  # times the effect of rounding
MARGIN_OF_DRAWS = 1.5  # times their spread, for a tensor that is further from eager's than zeros would be
MAX_RUNS = 8  # of eager, to measure that effect
LEAST_FAULT, LEAST_FAULT_IN_16_BITS = 0.01, 0.1  # as shares of the tensor
LEAST_FAULT_OF_A_NORM = 0.3  # in a graph that draws; a lower share would cost healthy graphs more runs
_FLOAT32_PUSH = 128  # roundings; a long float32 sum may be that far off
_LOST_STEP = 64  # roundings of the tensor that is updated
_MASK = 3e4
_DRAWS = Gap(
    Code.GRAPH_NOT_CHECKED,
    "the compiler draws other random numbers than eager does, as for dropout, so only gross errors would show",
)


class _RoundingMode(OpMode):
    """Pushes each op's results either way by their rounding error, and marks memory that nobody has written."""

    def __init__(self, seed: int, float32_push: float) -> None:
        super().__init__()
        self._count, self._float32_push = seed << 20, float32_push

    def handle(self, call: Call) -> object:
        result = call.run()
        spec = spec_of(call.op)
        if "empty" in call.name and result.is_floating_point():
            return result.fill_(math.nan)
        if call.tensors and not spec.computes_nothing and not spec.makes_constants:
            made = tensors_in(call.outputs(result))
            for tensor in made if spec.values is None else made[: spec.values]:
                if tensor.is_floating_point() and tensor.element_size() > 1 and all(tensor.stride()):
                    self._push(tensor.detach())
        return result

    def _push(self, tensor: Tensor) -> None:
        self._count += 1
        size = tolerance.epsilon(tensor.dtype) if tensor.dtype in copies.HALF else self._float32_push
        pushed = tensor + tensor * probe_like(tensor, self._count).sign() * size
        tensor.copy_(pushed.where(pushed.isfinite(), tensor))


@dataclasses.dataclass(frozen=True)
class _Row:
    name: str
    off: float  # the norm of the difference; or, if `compares_norms`, the difference of the norms
    size: float
    compares_norms: bool = False
    allowed: float = 0.0  # by what rounding and other draws have done to the eager run so far

    def measure(self, actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
        tensor = actual.get(self.name)
        if not self.compares_norms:
            return _distance(tensor, expected[self.name])
        return self.size if tensor is None else abs(_size(tensor) - self.size)


class GraphCheck:
    """One check of one call. `watch` is entered around the first eager run, to audit its ops."""

    def __init__(
        self,
        graph: CapturedGraph,
        call: GraphCall,
        *,
        backward: bool,
        watch: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self._graph, self._call, self._backward, self._watch = graph, call, backward, watch
        self.written: list[int] = []  # the inputs that the graph writes to
        self.draws = False
        self.is_in_backward = False  # whether the fault that was found is in the gradients alone

    def verdict(self) -> Verdict:
        call = self._call
        state = call.random_state()
        with call.same_draws(), suspended(), self._watch():
            eager = call.run(self._graph.eager, backward=self._backward)
            self.draws = call.may_draw and not all(map(torch.equal, state, call.random_state()))
        self.written = list(eager.written)
        if call.has_aliases(self.written):
            return unchecked(Code.GRAPH_NOT_CHECKED, "it writes to an input that shares memory with another")
        expected = self._named(eager)
        self._is_coarse = self._rounds_coarsely(expected)
        with call.same_draws():
            compiled = self._run(self._graph.compiled)
        actual = self._named(compiled)
        rows = self._far_off(actual, expected)
        if not rows:
            if (lost := self._lost_write(eager, compiled)) is not None:
                return lost
            if (name := _first_without_values(expected)) is not None:
                return unchecked(Code.GRAPH_NOT_CHECKED, f"{name} is all NaN in eager too, which proves nothing")
            return Verdict("ok", is_all_zeros=not any(tensor.any() for tensor in expected.values()))
        if (fault := self._beyond_rounding(rows + self._other_norms(rows, actual, expected), expected)) is not None:
            return fault
        if (row := next((row for row in rows if self._is_beyond_judging(row, expected[row.name])), None)) is not None:
            why = f"{row.name} differs from eager's, by an overflow, a tie or noise around zero, or else by a fault"
            return unchecked(Code.GRAPH_NOT_CHECKED, why)
        if self.draws:
            return self._by_slope(compiled) or Verdict("ok", gaps=(_DRAWS,))
        why = f"{rows[0].name} differs from eager's, but it is so sensitive to rounding that this proves nothing"
        is_minor = len(rows) * 4 <= len(expected)  # such as the gradient of a bias in front of a norm, which is noise
        return Verdict("ok") if is_minor else unchecked(Code.GRAPH_NOT_CHECKED, why)

    def _lost_write(self, eager: GraphResult, compiled: GraphResult) -> Verdict | None:
        """Detect an update that was left out. That of a moving average is too small a share of the tensor to show."""
        for position, right in eager.written.items():
            old = self._call.tensors[position].detach()
            if self.draws or not old.is_floating_point() or old.shape != right.shape:
                continue
            # Beyond the coarsest rounding in the graph, since a step of nothing but noise may be zero when compiled.
            eps = tolerance.epsilon(torch.bfloat16 if self._is_coarse else torch.float32)
            has_moved = ((right - old).abs() > _LOST_STEP * eps * old.abs()) & (old != 0)
            if torch.equal(compiled.written.get(position, old), old) and has_moved.sum() * 2 > max(old.numel(), 8):
                note = f"it leaves {self._graph.input_names()[position]} unchanged, which eager updates"
                return Verdict("fault", math.inf, 0.0, note, math.inf)
        return None

    def _is_beyond_judging(self, row: _Row, expected: Tensor) -> bool:
        """Return whether `_beyond_rounding` has passed over a difference that other draws do not explain either."""
        if not math.isfinite(row.off):
            return True
        is_a_zero_output = row.size == 0 and row.name.startswith("output")
        return not self.draws and (is_a_zero_output or not (expected.is_floating_point() or expected.is_complex()))

    def _run(self, function: Function, shifts: Mapping[int, Tensor] | None = None) -> GraphResult:
        with suspended():
            return self._call.run(function, backward=self._backward and shifts is None, shifts=shifts)

    def _named(self, result: GraphResult) -> dict[str, Tensor]:
        names = self._graph.input_names()
        named = {f"output {position}": tensor.detach() for position, tensor in result.outputs.items()}
        named |= {
            f"the new value of {names[i]}": result.written.get(i, self._call.tensors[i]).detach() for i in self.written
        }
        return named | {f"the gradient of {names[i]}": tensor for i, tensor in result.gradients.items()}

    def _rounds_coarsely(self, expected: dict[str, Tensor]) -> bool:
        tensors = [*self._call.tensors.values(), *expected.values()]
        examples = [node.meta.get("example_value") for node in self._graph.eager.graph.nodes]
        return self._uses_tf32 or any(each.dtype in copies.HALF for each in (*tensors, *tensors_in(examples)))

    @property
    def _uses_tf32(self) -> bool:
        kind = self._call.device.type
        has_convolutions = any("conv" in str(node.target) for node in self._graph.eager.graph.nodes)
        return bool(arithmetic.matmul_mode(kind) or (has_convolutions and arithmetic.conv_mode(kind)))

    def _far_off(self, actual: dict[str, Tensor], expected: dict[str, Tensor]) -> list[_Row]:
        least = LEAST_FAULT_IN_16_BITS if self._is_coarse else LEAST_FAULT
        rows = [_Row(name, _distance(actual.get(name), tensor), _size(tensor)) for name, tensor in expected.items()]
        # A gradient that should be zero is the noise of the others' rounding.
        noise = least * 1e-3 * math.hypot(*(row.size for row in rows if row.name.startswith("the gradient")))
        far = [row for row in rows if row.off > least * row.size + 1e-30]
        return [row for row in far if not (row.name.startswith("the gradient") and row.off <= noise)]

    def _other_norms(self, rows: list[_Row], actual: dict[str, Tensor], expected: dict[str, Tensor]) -> list[_Row]:
        """List the tensors whose norm is far from eager's. Other draws move a norm much less than they move values."""
        norms = [dataclasses.replace(row, compares_norms=True) for row in rows if self.draws and math.isfinite(row.off)]
        norms = [dataclasses.replace(row, off=row.measure(actual, expected)) for row in norms]
        return [row for row in norms if row.off > LEAST_FAULT_OF_A_NORM * row.size]

    def _beyond_rounding(self, rows: list[_Row], expected: dict[str, Tensor]) -> Verdict | None:
        """Return a fault if some difference is beyond what rounding, and other draws, do to the eager run."""
        rows = [row for row in rows if row.size > 0 and expected[row.name].is_floating_point()]
        if self._is_coarse:  # an overflow may come a step sooner or later
            has_float16 = self._call.autocast == torch.float16 or any(
                t.dtype == torch.float16 for t in expected.values()
            )
            rows = [row for row in rows if math.isfinite(row.off) or not has_float16]
        push = tolerance.TF32_EPS if self._uses_tf32 else _FLOAT32_PUSH * tolerance.epsilon(torch.float32)
        if arithmetic.matmul_mode(self._call.device.type) == "bf16":
            push = tolerance.epsilon(torch.bfloat16)
        with self._call.same_draws():  # each run goes on in the streams, so that it draws anew
            for seed in range(MAX_RUNS):
                if not rows:
                    return None
                with suspended(), _RoundingMode(seed, push).active():
                    pushed = self._named(self._call.run(self._graph.eager, backward=self._backward))
                # A rare draw, such as a dropped layer, may come to the compiled run alone. So each of them must be off.
                again = self._named(self._run(self._graph.compiled)) if self.draws else None
                for index, row in enumerate(rows):
                    allowed = max(row.allowed, self._allowance(row, row.measure(pushed, expected)))
                    off = row.off if again is None else min(row.off, row.measure(again, expected))
                    rows[index] = dataclasses.replace(row, off=off, allowed=allowed)
                rows = [row for row in rows if row.off > row.allowed]
        return self._fault(rows[0]) if rows else None

    def _allowance(self, row: _Row, spread: float) -> float:
        """Return how far off the compiled tensor may be, if another eager run is `spread` off."""
        if self.draws and not row.compares_norms:
            return min(MARGIN * spread, max(MARGIN_OF_DRAWS * spread, row.size))
        return MARGIN * spread

    def _fault(self, row: _Row) -> Verdict:
        self.is_in_backward = row.name.startswith("the gradient")
        share, explained = row.off / row.size, row.allowed / row.size
        note = f"{row.name} has NaN, infinity or another shape where eager's has not"
        if math.isfinite(share):
            cause = "rounding and other random draws explain" if self.draws else "rounding explains"
            what = f"the norm of {row.name}" if row.compares_norms else row.name
            note = f"{what} is {percent(share)} off eager's, where {cause} at most {percent(explained)}"
        return Verdict("fault", share, explained, note, share)

    def _by_slope(self, compiled: GraphResult) -> Verdict | None:
        if not compiled.gradients or self._is_coarse:
            return None

        def eager_ratio() -> slopes.Ratio:
            with self._call.same_draws():
                return self._ratio(self._graph.eager, self._run(self._graph.eager))

        why = slopes.why_not_the_slope(self._ratio(self._graph.compiled, compiled), eager_ratio)
        self.is_in_backward = why is not None
        return None if why is None else Verdict("fault", math.inf, 0.0, why, math.inf)

    def _ratio(self, function: Function, result: GraphResult) -> slopes.Ratio:
        direction, slope = slopes.direction(self._call.tensors, result.gradients)

        def outputs_at(step: float) -> dict[int, Tensor]:
            with self._call.same_draws():
                outputs = self._run(function, {key: shift * step for key, shift in direction.items()}).outputs
            return {position: each.detach() for position, each in outputs.items() if each.requires_grad}

        def ratio(step: float) -> float:
            above, below = outputs_at(step), outputs_at(-step)
            rise = sum(float(((above[key] - below[key]) * probe_like(below[key], key)).sum()) for key in above)
            return rise / (2 * step * slope) if slope > 0 else math.nan

        return ratio


def _first_without_values(tensors: Mapping[str, Tensor]) -> str | None:
    return next((name for name, tensor in tensors.items() if tensor.numel() and tensor.isnan().all()), None)


def _as_numbers(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).float()


def _norm(values: Tensor) -> float:
    largest = float(values.abs().max()) if values.numel() else 0.0
    return largest * float((values / largest).norm()) if 0 < largest < math.inf else largest


def _size(tensor: Tensor) -> float:
    values = _as_numbers(tensor).nan_to_num(0, 0, 0)
    return _norm(values.masked_fill(values < -_MASK, 0))


def _distance(actual: Tensor | None, expected: Tensor) -> float:
    """Return the norm of the difference where `expected` is finite, or infinity if `actual` is not so there."""
    if actual is None:
        return _size(expected)
    if actual.shape != expected.shape:
        return math.inf
    ours, right = _as_numbers(actual), _as_numbers(expected)
    is_judged = right.isfinite() & ~((right < -_MASK) & (ours < -_MASK))
    off = _norm((ours - right).masked_fill_(~is_judged, 0))
    return off if math.isfinite(off) else math.inf
