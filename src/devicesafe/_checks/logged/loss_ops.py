"""What the ops of one of Hugging Face's steps show about how its loss was made."""

from __future__ import annotations

from torch import Tensor

from devicesafe._core.compat import autograd
from devicesafe._core.dispatch.call import Call, tensors_in
from devicesafe._core.dispatch.mode import OpObserver
from devicesafe._core.placement import Memory, is_plain, memory_of

_MEAN, _SUM = 1, 2  # a loss op's `reduction`
_CROSS_ENTROPIES = ("aten::nll_loss_forward", "aten::nll_loss2d_forward")
_KEEP_A_COUNT = ("aten::clamp", "aten::clamp_min", "aten::_to_copy", "aten::add")  # as guards against zero do
MAX_SUMS = 256
_SCALINGS = {"aten::mul": 1, "aten::mul_": 1, "aten::div": -1, "aten::div_": -1}  # each with the exponent of its number


class LossOps(OpObserver):
    def __init__(self) -> None:
        self.item_count: Tensor | None = None  # `num_items_in_batch`, once the Trainer has handed it on
        self.reads_item_count = self.takes_a_mean = self.has_unseen_ops = False
        self._sums: dict[Memory, tuple[Tensor, tuple[int, ...]]] = {}  # each with its addends' count, and their rows
        self.factors: list[float] = []  # by which single numbers were multiplied
        self.cross_entropies: list[tuple[Tensor, Tensor]] = []  # each sum over labels, and the number of those

    def wants(self, call: Call) -> bool:
        return autograd.current_node() is None and (self.item_count is not None or call.name in _CROSS_ENTROPIES)

    def on_skipped(self, name: str, why: str) -> None:
        # A collective or a sparse op reads no count, but compiled code and a fused loss may.
        self.has_unseen_ops = self.has_unseen_ops or not name.startswith(("aten::", "c10d::"))

    def after_op(self, call: Call, result: object) -> None:
        count, outputs = self.item_count, tensors_in(result)
        if count is not None and any(is_plain(each) and memory_of(each) == memory_of(count) for each in call.tensors):
            self.reads_item_count = True
        if not outputs or outputs[0].numel() != 1 or not is_plain(outputs[0]):
            return
        if self._divides_a_sum_by_its_count(call):
            self.takes_a_mean = True
            return
        self._note_sum(call, outputs[0])
        if not outputs[0].is_floating_point():
            return
        self.takes_a_mean = self.takes_a_mean or call.name == "aten::mean" or call["reduction"] == _MEAN
        if call.name in _SCALINGS and (number := _number_in(call)):
            self.factors.append(number ** _SCALINGS[call.name])
        if call.name in _CROSS_ENTROPIES and call["reduction"] in (_MEAN, _SUM) and call["weight"] is None:
            loss, labels = outputs[0].detach().float(), call["target"].ne(call["ignore_index"]).sum()
            self.cross_entropies.append((loss * labels if call["reduction"] == _MEAN else loss.clone(), labels))

    def _note_sum(self, call: Call, result: Tensor) -> None:
        if not call.tensors or len(self._sums) >= MAX_SUMS:
            return
        first = call.tensors[0]
        if call.name == "aten::sum" or call["reduction"] == _SUM:
            self._sums[memory_of(result)] = result, (first.numel(), *first.shape[:1])
        elif call.name in _KEEP_A_COUNT and (earlier := self._sum_in(first)) is not None:
            self._sums[memory_of(result)] = result, earlier

    def _sum_in(self, value: object) -> tuple[int, ...] | None:
        known = self._sums.get(memory_of(value)) if isinstance(value, Tensor) and is_plain(value) else None
        return None if known is None else known[1]

    def _divides_a_sum_by_its_count(self, call: Call) -> bool:
        """That is a mean by hand: over its rows or its elements, or over a mask that the step has summed itself."""
        sizes = self._sum_in(call.args[0]) if _SCALINGS.get(call.name) == -1 else None
        return sizes is not None and (self._sum_in(call.args[1]) is not None or _number_in(call) in sizes)


def _number_in(call: Call) -> float | None:
    other = call.args[1]
    if isinstance(other, Tensor):
        return float(other) if other.is_cpu and other.dim() == 0 and not other.requires_grad else None
    return float(other) if isinstance(other, (int, float)) else None
