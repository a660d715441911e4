"""Making right what Lightning's `self.log(sync_dist=True)` reduces over ranks, or saying why it is not.

Lightning reduces logged values one by one, in each rank's own order, whenever that rank first asks for them. So before
each of an epoch's reductions the ranks compare what they have waiting. A rank waits only where stock's would wait too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

from devicesafe._checks.ranks import compat, row_proof
from devicesafe._checks.ranks.padding import Padding
from devicesafe._checks.ranks.second_states import Repeats
from devicesafe._core.compat import distributed, lightning_results
from devicesafe._core.context import RunContext
from devicesafe._core.dispatch import call_site
from devicesafe._core.dispatch.mode import suspended
from devicesafe._core.events import Code, recording
from devicesafe._core.metrics import sync
from devicesafe._core.sampling import Sampler

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Read = Callable[[Any, bool], object]


@dataclasses.dataclass
class _LastBatch:
    """What is known about a value that was logged for a batch of one item, which may be a repeat."""

    repeats: Repeats
    evidence: row_proof.Evidence
    totals_before: dict[str, Tensor]
    updates: int  # of the value, with this one


class LoggedValues:
    """One stage's. Make it in `setup`, which Lightning puts between two barriers, and call `count_ranks` after that."""

    def __init__(self, trainer: Trainer, context: RunContext, padding: Callable[[], Padding | None]) -> None:
        self._trainer, self._context, self._padding = trainer, context, padding
        self._size, self._count = dist.get_world_size(), sync.Count(context, "logged")
        self._prefix = f"devicesafe/logged/{distributed.collectives_so_far()}"
        self._is_on_every_rank: bool | None = None
        self._lines: dict[str, str | None] = {}  # where each synced value is logged, by its key
        self._last_batches: dict[str, _LastBatch] = {}
        self._sampler, self._is_batch_due, self._step_reductions = Sampler(first=1), False, 0

    def count_ranks(self) -> None:
        if self._is_on_every_rank is None:
            self._is_on_every_rank = self._count.read() == self._size

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for results in lightning_results.collections(self._trainer):
                update, read = functools.partial(self._update, results), functools.partial(self._read, results)
                stack.enter_context(lightning_results.PATCH.method_replaced(results, lightning_results.UPDATE, update))
                stack.enter_context(lightning_results.PATCH.method_replaced(results, lightning_results.READ, read))
            yield

    def _emit(self, item: Any, code: Code, message: str) -> None:
        self._context.emit(code, f"self.log({item.meta.name!r})", self._trainer.strategy.root_device, message)

    # ---- as values are logged --------------------------------------------------------------------------------------

    def begin_batch(self) -> None:
        self._is_batch_due = self._sampler.step()

    def _update(self, results: Any, update: Callable[..., None], key: str, value: object, *args: object) -> None:
        item = results[key]
        if compat.is_synced(item):
            is_new = key not in self._lines
            if is_new:
                self._lines[key] = call_site.user_line()
            if item.meta.on_step and self._is_on_every_rank:
                self._compare_step_order(key, item, is_new)
            padding = self._padding()
            if padding is not None and not padding.is_over and item.meta.on_epoch and compat.adds_up(item):
                self._note_repeats(key, item, value, padding)
        update(key, value, *args)

    def _note_repeats(self, key: str, item: Any, value: object, padding: Padding) -> None:
        repeats = padding.repeats
        evidence = padding.evidence_of(key, value) if repeats.batch_size == 1 and self._is_on_every_rank else None
        if evidence is not None and key not in self._last_batches:
            self._last_batches[key] = _LastBatch(repeats, evidence, compat.totals(item), item.update_count + 1)
        elif padding.is_last_batch:
            self._emit_repeats_counted(key, item, repeats)

    def _emit_repeats_counted(self, key: str, item: Any, repeats: Repeats) -> None:
        why = (
            "it is one number for a whole batch. Log a torchmetrics Metric that is given one row an item, such as a "
            "MeanMetric of unreduced losses"
        )
        self._emit(item, *repeats.counted(self._lines[key], why))

    def _compare_step_order(self, key: str, item: Any, is_new: bool) -> None:
        """Warn if another rank reduces another value now. It looks at new values, and at batches 1, 2, 4 and so on."""
        self._step_reductions += 1
        if not (self._is_batch_due or is_new):
            return
        try:
            place = f"{self._prefix}/{self._step_reductions}"
            first = distributed.shared_store().compare_set(place, "", item.meta.name).decode()
        except RuntimeError:  # the store's rank has ended, and the reduction is about to say so
            return
        if first != item.meta.name:
            message = (
                f"The value logged at {self._lines[key]} is reduced with another rank's {first!r} at this step, so "
                "both are wrong. Log the same values in the same order on every rank."
            )
            self._emit(item, Code.RANKS_DIFFER, message)

    # ---- as an epoch's values are reduced --------------------------------------------------------------------------

    def _read(self, results: Any, read: Read, item: Any, on_step: bool) -> object:
        if not on_step and compat.is_waiting(item) and not self._is_on_every_rank:
            message = "Not every rank has the callback with the same options, so logged values are reduced as in stock."
            self._context.emit(Code.LOGS_NOT_CHECKED, "self.log", "any", message)
        while not on_step and compat.is_waiting(item) and self._is_on_every_rank:
            with suspended():
                self._reduce_next({key: each for key, each in results.valid_items() if compat.is_waiting(each)}, read)
        return read(item, on_step)

    def _reduce_next(self, waiting: dict[str, Any], read: Read) -> None:
        """Reduce the value that each rank has first. If they differ, which stock would mix up, match all by name."""
        names = {f"{key}/{item.meta.sync.op}": key for key, item in waiting.items()}
        mine = {name: self._describe(key, waiting[key]) for name, key in names.items()}
        ranks = sync.gather_json(mine, None, sync.wire_device(None, self._trainer.strategy.root_device))
        recording.log_other_ranks()
        firsts = {next(iter(rank)) for rank in ranks}
        shared = [name for name in ranks[0] if all(name in rank for rank in ranks)]
        for name in shared[:1] if len(firsts) == 1 else shared:
            self._reduce(names[name], waiting[names[name]], [rank[name] for rank in ranks], read)
        if len(firsts) == 1:
            return
        for name, key in names.items():
            if name in shared:
                message = "The ranks logged their values in different orders. Matched them by name, and not by turn."
                self._emit(waiting[key], Code.LOGS_MATCHED, message)
                continue
            message = (
                f"The value logged at {self._lines.get(key)} has sync_dist=True, but not every rank has logged it in "
                "this epoch. Each rank that has reports its own value, where stock would mix up values. Log it on "
                "every rank in every epoch, or pass rank_zero_only=True."
            )
            self._emit(waiting[key], Code.RANKS_DIFFER, message)
            self._last_batches.pop(key, None)
            with compat.not_synced(waiting[key]):
                read(waiting[key], False)

    def _describe(self, key: str, item: Any) -> dict[str, object]:
        last = self._last_batches.get(key)
        if last is None:
            return {"weight": compat.weight(item), "evidence": [], "is_spoiled": False}
        return {
            "weight": compat.weight(item),
            "evidence": [last.evidence],
            "is_spoiled": last.updates != item.update_count,
        }

    def _reduce(self, key: str, item: Any, ranks: list[dict[str, Any]], read: Read) -> None:
        last, weight = self._last_batches.pop(key, None), sum(rank["weight"] for rank in ranks)
        has_repeats = any(rank["evidence"] for rank in ranks)
        is_proved = row_proof.is_proved([rank["evidence"] for rank in ranks]) and not any(
            rank["is_spoiled"] for rank in ranks
        )
        totals = compat.totals(item)
        if last is not None and not is_proved:
            self._emit_repeats_counted(key, item, last.repeats)
        elif last is not None:
            self._emit(item, *last.repeats.left_out())
            totals = totals if last.repeats.origin is None else last.totals_before
        is_rounded = compat.has_integer_weight(item) and weight % self._size != 0
        with compat.totals_replaced(item, totals, has_float_weight=is_rounded or (has_repeats and is_proved)):
            read(item, False)
        if is_rounded:
            message = (
                f"The ranks' batch sizes add up to {weight:,.0f}, and Lightning rounds down their mean, which makes "
                "the value too large. Kept that mean exact. Nothing needs doing."
            )
            self._emit(item, Code.LOG_WEIGHTS_WIDENED, message)
