"""Making right what Lightning's `self.log(sync_dist=True)` reduces over ranks, or saying why it is not.

Lightning reduces logged values one by one, in each rank's own order, whenever that rank first asks for them. So before
each of an epoch's reductions the ranks compare what they have waiting, and nothing is decided about the later ones.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from devicesafe import _patches
from devicesafe._compat import distributed, logged
from devicesafe._context import RunContext
from devicesafe._dispatch import call_site
from devicesafe._dispatch.mode import suspended
from devicesafe._events import Code, recording
from devicesafe._metrics import sync
from devicesafe._metrics.padding import Padding
from devicesafe._warnings import warn

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

PATIENCE = 10.0  # seconds of waiting for a rank that has not logged a value, before that is said
LONGEST_WAIT = 60.0  # seconds at the store; then the collective waits, and notices a rank that has died
_CURE = "Log it on every rank in every epoch, or pass rank_zero_only=True."


class LoggedValues:
    """One stage's. Make it in `setup`, which Lightning puts between two barriers."""

    def __init__(self, trainer: Trainer, context: RunContext, padding: Callable[[], Padding | None]) -> None:
        self._trainer, self._context, self._padding = trainer, context, padding
        self._store, self._size = distributed.shared_store(), dist.get_world_size()
        self._prefix = f"devicesafe/logged/{distributed.collectives_so_far()}"
        self._store.add(f"{self._prefix}/ranks", 1)
        self._lines: dict[str, str | None] = {}  # where each synced value is logged, by its key
        self._epochs = self._round = 0
        self._step_order: list[str] = []  # the values that were reduced at once, in this batch
        self._batches = 0

    @functools.cached_property
    def _is_on_every_rank(self) -> bool:
        present = self._store.add(f"{self._prefix}/ranks", 0)
        if present != self._size:
            message = "Not every rank has the callback, so logged values are reduced as in stock, and are not checked."
            self._context.emit(Code.LOGS_NOT_CHECKED, "self.log", "any", message)
        return present == self._size

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for results in logged.collections(self._trainer):
                update, read = functools.partial(self._update, results), functools.partial(self._read, results)
                stack.enter_context(_patches.method_replaced(results, logged.UPDATE, update))
                stack.enter_context(_patches.method_replaced(results, logged.READ, read))
            stack.enter_context(
                _patches.method_replaced(logged.connector(self._trainer), "on_epoch_end", self._end_epoch)
            )
            yield

    def _say(self, code: Code, item: Any, message: str) -> None:
        self._context.emit(code, f"self.log({item.meta.name!r})", self._trainer.strategy.root_device, message)

    # ---- as values are logged --------------------------------------------------------------------------------------

    def _update(self, results: Any, update: Callable[..., None], key: str, *args: object, **kwargs: object) -> None:
        item = results[key]
        if not logged.is_synced(item):
            return update(key, *args, **kwargs)
        if key not in self._lines:
            self._lines[key] = call_site.user_line()
            self._store.add(f"{self._prefix}/logs/{key}", 1)
        if item.meta.on_step:
            self._compare_step_order(key, item)
        padding = self._padding()
        if padding is None or not padding.is_last_batch or not item.meta.on_epoch or not logged.adds_up(item):
            return update(key, *args, **kwargs)
        repeats = padding.repeats
        if repeats.last_batch_size != 1:
            message = (
                f"The value logged at {self._lines[key]} counts {repeats.describe()}, which the sampler added to even "
                "out the ranks. Log a torchmetrics Metric that is given one row an item, such as a MeanMetric of "
                "unreduced losses, or evaluate on one device."
            )
            self._say(repeats.code, item, message)
            return update(key, *args, **kwargs)
        message = f"Left out {repeats.describe()}, which the sampler added to even out the ranks. Nothing needs doing."
        self._say(Code.REPEATS_LEFT_OUT, item, message)
        with logged.totals_kept(item) if repeats.is_on_this_rank else contextlib.nullcontext():
            return update(key, *args, **kwargs)

    def begin_batch(self) -> None:
        self._batches += 1
        self._step_order.clear()

    def _compare_step_order(self, key: str, item: Any) -> None:
        """Warn if another rank reduces another value now. It looks at new values, and at batches 1, 2, 4 and so on."""
        self._step_order.append(key)
        if self._batches & (self._batches - 1) and item.update_count:
            return
        place = f"{self._prefix}/step/{self._epochs}/{self._batches}/{len(self._step_order)}"
        first = self._store.compare_set(place, "", item.meta.name).decode()
        if first != item.meta.name:
            message = (
                f"The value logged at {self._lines[key]} is reduced with another rank's {first!r} at this step, so "
                "both are wrong. Log the same values in the same order on every rank."
            )
            self._say(Code.RANKS_DIFFER, item, message)

    # ---- as an epoch's values are reduced --------------------------------------------------------------------------

    def _read(self, results: Any, read: Callable[[Any, bool], object], item: Any, on_step: bool) -> object:
        while not on_step and logged.is_waiting(item) and self._is_on_every_rank:
            waiting = {key: each for key, each in results.valid_items() if logged.is_waiting(each)}
            with suspended():
                self._reduce_one(waiting, read)
        return read(item, on_step)

    def _reduce_one(self, waiting: dict[str, Any], read: Callable[[Any, bool], object]) -> None:
        """Reduce the first value that every rank has waiting. If there is none, give one this rank's own value."""
        mine = {f"{key}/{item.meta.sync.op}": item for key, item in waiting.items()}
        first_key, first = next(iter(waiting.items()))
        if self._all_ranks_come(first_key):
            wire = sync.wire_device(None, self._trainer.strategy.root_device)
            ranks = sync.gather_json({name: logged.weight(item) for name, item in mine.items()}, None, wire)
            recording.log_other_ranks()
            name = next((name for name in ranks[0] if all(name in rank for rank in ranks)), None)
            if name is not None:
                self._reduce(mine[name], [rank[name] for rank in ranks], read)
                if len({next(iter(rank)) for rank in ranks}) > 1:
                    message = (
                        "The ranks logged their values in different orders. Matched them by name, and not by turn."
                    )
                    self._say(Code.LOGS_MATCHED, mine[name], message)
                return
        message = (
            f"The value logged at {self._lines.get(first_key)} has sync_dist=True, but not every rank has logged it in "
            f"this epoch. Each rank that has reports its own value, where stock would hang or mix up values. {_CURE}"
        )
        self._say(Code.RANKS_DIFFER, first, message)
        with logged.not_synced(first):
            read(first, False)

    def _reduce(self, item: Any, weights: list[float], read: Callable[[Any, bool], object]) -> None:
        if not logged.has_integer_weight(item) or sum(weights) % self._size == 0:
            read(item, False)
            return
        with logged.float_weight(item):
            read(item, False)
        message = (
            f"The ranks' batch sizes add up to {sum(weights):,.0f}, and Lightning rounds down their mean, which makes "
            "the value too large. Kept that mean exact. Nothing needs doing."
        )
        self._say(Code.LOG_WEIGHTS_WIDENED, item, message)

    def _all_ranks_come(self, key: str) -> bool:
        """Wait until each rank has come to this reduction, or one has ended the epoch without it."""
        self._round += 1
        epoch = f"{self._prefix}/epoch/{self._epochs}"
        arrived, started, has_warned = self._store.add(f"{epoch}/{self._round}", 1), time.monotonic(), False
        while arrived < self._size and (waited := time.monotonic() - started) < LONGEST_WAIT:
            if self._store.add(f"{epoch}/ended", 0):
                return False
            if waited > PATIENCE and not has_warned and self._store.add(f"{self._prefix}/logs/{key}", 0) < self._size:
                has_warned = True
                warn(
                    f"devicesafe: this rank has waited {PATIENCE:.0f} s to reduce the value logged with sync_dist=True "
                    f"at {self._lines.get(key)}, which another rank has never logged. {_CURE}",
                    on_any_rank=True,
                )
            time.sleep(min(0.0002 + waited / 10, 0.05))
            arrived = self._store.add(f"{epoch}/{self._round}", 0)
        return True

    def _end_epoch(self, on_epoch_end: Callable[[], None]) -> None:
        on_epoch_end()
        self._store.add(f"{self._prefix}/epoch/{self._epochs}/ended", 1)
        self._epochs, self._round, self._batches = self._epochs + 1, 0, 0
        self._step_order.clear()
