"""The check's part in a Lightning stage on several ranks: it follows each pass over a data set, and `self.log`."""

from __future__ import annotations

from collections.abc import Callable

from devicesafe._checks.ranks import compat
from devicesafe._checks.ranks.logged_values import LoggedValues
from devicesafe._checks.ranks.padding import Padding, repeats_of_loader
from devicesafe._checks.ranks.row_proof import LoadersTensors
from devicesafe._core.compat import distributed, lightning_results
from devicesafe._core.events import Code
from devicesafe._core.run import Check, Pairs, Run


class RanksCheck(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.padding: Padding | None = None  # of the loader in hand; metrics' observers read it
        self._paddings: dict[int, Padding | None] = {}  # of this evaluation, by the loader's index
        self._loaders_tensors: LoadersTensors | None = None  # of a batch that may be the last of such a loader
        self._logs = self._watch_logged_values() if distributed.is_distributed() else None

    def _watch_logged_values(self) -> LoggedValues | None:
        if not lightning_results.is_as_expected(self.run.trainer):
            self.context.emit(Code.LOGS_NOT_CHECKED, "self.log", "any", lightning_results.NOT_AS_EXPECTED)
            return None
        logs = LoggedValues(self.run.trainer, self.context, self._padding_if_followed)
        self.run.hold(logs.watched())  # even if the check breaks, since the other ranks count on its collectives
        return logs

    def _padding_if_followed(self) -> Padding | None:
        return self.padding if self.context.has_check("ranks") else None

    def on_batch_cast(self, batch: object, converted: object, pairs: Pairs) -> Callable[[Pairs], None] | None:
        self._loaders_tensors = LoadersTensors(batch) if self._may_end_a_padded_pass() else None
        if self._loaders_tensors is None:
            return None
        self._loaders_tensors.follow(pairs)
        return self._loaders_tensors.follow

    def _may_end_a_padded_pass(self) -> bool:
        trainer, padding = self.run.trainer, self.padding
        if not (trainer.evaluating or trainer.sanity_checking):
            return False
        return not self._paddings or (padding is not None and padding.index + 2 >= padding.repeats.batches)

    def on_trainer_hook(self, name: str, args: tuple[object, ...]) -> None:
        # The cast is the first thing of ours after the barrier that follows `setup`, unless the strategy makes none.
        if self._logs is not None and (name == "before_cast" or name.endswith("_batch_start")):
            self._logs.count_ranks()
        if name.endswith("_batch_start"):
            if self._logs is not None:
                self._logs.begin_batch()
            is_evaluation = name in ("on_validation_batch_start", "on_test_batch_start")
            self.padding = self._padding_of(*args[1:]) if is_evaluation else None
        elif name in ("on_validation_epoch_end", "on_test_epoch_end"):
            self.padding = next((each for each in self._paddings.values() if each and each.is_last_batch), None)
            if self.padding is not None:
                self.padding.is_over, self._loaders_tensors = True, None
        elif name in ("on_validation_end", "on_test_end"):
            self.padding, self._paddings = None, {}

    def _padding_of(self, index: object, loader_index: object = 0) -> Padding | None:
        assert isinstance(index, int) and isinstance(loader_index, int)
        if loader_index not in self._paddings:
            loaders, are_sequential = compat.evaluation_loaders(self.run.trainer)
            candidates = loaders[loader_index : loader_index + 1] if are_sequential else loaders
            is_alone = len(candidates) == 1 and not compat.step_takes_iterator(self.run.trainer)
            repeats = next(filter(None, (repeats_of_loader(each, is_alone) for each in candidates)), None)
            self._paddings[loader_index] = None if repeats is None else Padding(repeats)
        padding = self._paddings[loader_index]
        if padding is not None:
            padding.begin_batch(index, self._loaders_tensors)
        return padding
