"""The adapter of a Metric of torchmetrics: where its states are, and the dtypes that they would have in stock."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from devicesafe._core import trees
from devicesafe._core.compat import torchmetrics as tm_compat
from devicesafe._core.compat.torchmetrics import Metric
from devicesafe._core.dispatch import call_site
from devicesafe._core.events import Code
from devicesafe._core.metrics import casts, kin, side_effects, states, widening
from devicesafe._core.metrics.adapter import MetricAdapter, MetricCall, MetricOptions
from devicesafe._core.metrics.states import Checkpoint
from devicesafe._core.metrics.temporary_copy import TemporaryCopy
from devicesafe._core.metrics.traits import MetricTraits
from devicesafe._core.placement import CPU, fits
from devicesafe._core.text import dtype_name

ATTRIBUTE = "_devicesafe"


def adapter_of(metric: object) -> TorchMetricsAdapter | None:
    return vars(metric).get(ATTRIBUTE)


class TorchMetricsAdapter(MetricAdapter):
    """A wrapped metric keeps it under `ATTRIBUTE`. So does a collection, which uses only its options."""

    def __init__(self, metric: object, options: MetricOptions) -> None:
        super().__init__(metric, options, MetricTraits())
        # What casts have done or would have done. Whatever blocks, undoes or widens one adds to these: `overrides.py`
        # and the methods below. A run as in stock adds the dtypes that its update has left.
        self.buffers, self.parameters = casts.BufferOriginals(), casts.ParameterOriginals()
        self.stock_dtypes = casts.StockDtypes()
        # What a run as in stock may do. Wrapping guesses, `inspect` sets them, and `stock_run.py` after a call.
        self.inner_metrics: list[Metric] | None = None
        self.can_run_twice = self.has_shown_side_effects = False
        self.stock_methods: dict[str, tuple[object, object]] = {}  # `update` and `compute`: before and after wrapping
        self._backward_hooks_left = 2

    def copy_for(self, clone: object) -> TorchMetricsAdapter:
        twin = TorchMetricsAdapter(clone, self.options)
        twin.traits, twin.can_run_twice, twin.on_first_call = self.traits, self.can_run_twice, self.on_first_call
        twin.stock_dtypes, twin.placement = self.stock_dtypes.copy(), self.placement.copy()
        return twin

    def prepare_first_call(self) -> bool:
        super().prepare_first_call()
        return adapter_of(self.metric) is self  # else it has turned out to be ignored

    def inspect(self) -> None:
        """Look a finished metric over. Place and widen its states, and widen its constants."""
        metric, self.on_first_call = self.metric, None
        if self.placement.original_device is not None:
            return
        self.undo_casts()
        self.traits, self.inner_metrics = MetricTraits.of(metric), None
        self.can_run_twice = not self.has_shown_side_effects and side_effects.can_run_twice(metric)
        if self.can_run_twice and not self.kin.members:  # its ops then depend on its settings and its inputs alone
            self.kin = kin.join(metric, self.options.context) or self.kin
        if self.device.type == "cpu":  # one that was built from parts on a device does not know it
            tm_compat.set_target_device(metric, states.device_of_parts(metric))
        self.place_states()
        if self.min_dtype is None:
            return
        widened, rounded = casts.widen_constants(metric)
        if widened:
            self.emit_upcast(f"Widened {', '.join(widened)}", self.device)
        if rounded:
            message = (
                f"Its {', '.join(rounded)} had been rounded to 16 bits before it was wrapped, which cannot be undone. "
                "Make the metric in float32, and wrap it before any cast."
            )
            self.emit(Code.CONSTANTS_ROUNDED, self.device, message)
        self.buffers.keep(metric)

    def undo_casts(self) -> None:
        if (dtype := self.buffers.restore()) is not None:
            buffers = tm_compat.buffers(self.metric).items()
            cast = (name for name, each in buffers if each is not None and each.is_floating_point())
            self.stock_dtypes.tensors.update(dict.fromkeys(cast, dtype))
            self.emit_upcast(f"Put back its buffers after a cast to {dtype_name(dtype)}", self.device)

    def emit_if_used_in_loss(self, value: object) -> None:
        """Emit an event if a backward pass goes through this batch value, whose exact call is wider than stock's."""
        if not self._backward_hooks_left or not isinstance(value, Tensor) or value.grad_fn is None:
            return
        self._backward_hooks_left -= 1
        message, device = f"Its value at {call_site.user_line()} is part of the loss, ", self.device
        if self.options.is_explicit:
            message += (
                f"and is computed in {dtype_name(self.min_dtype)}, as devicesafe.wrap asks. So the weights differ a "
                "little from those of a run without devicesafe. To train exactly as without it, leave it to the "
                "callback."
            )
        else:
            message += "so it is left as in stock. The states, and so the value for the epoch, are exact."
        value.grad_fn.register_prehook(lambda gradients: self.emit(Code.METRIC_IS_LOSS, device, message))

    def undo_auto_move(self) -> None:
        if self.placement.was_auto_moved:
            self.placement.was_auto_moved = False
            self.metric.to(CPU)

    def _auto_move(self, device: torch.device) -> None:
        self.placement.was_auto_moved = True
        self.metric.to(device)
        if device.type not in self.placement.cpu_fallbacks:
            message = (
                f"Moved the metric to {device}, where its inputs are; nothing else moves it. To have it moved with "
                "the model, keep it in an nn.ModuleList or nn.ModuleDict."
            )
            self.emit(Code.METRIC_MOVED, device, message)

    # ---- states ----------------------------------------------------------------------------------------------------

    @property
    def device(self) -> torch.device:
        return tm_compat.target_device(self.metric)

    @property
    def update_count(self) -> int:
        return self.metric.update_count

    @property
    def is_16_bit_in_stock(self) -> bool:
        return bool(self.stock_dtypes)

    def family(self) -> list[TorchMetricsAdapter]:
        return list(filter(None, map(adapter_of, states.family(self.metric))))

    def states(self) -> Sequence[object]:
        return states.values(self.metric)

    def tensor_states(self) -> dict[str, Tensor]:
        return states.tensors_by_name(self.metric)

    def has_states_unfit_for(self, device: torch.device) -> bool:
        return states.needs_float64(self.metric, device)

    def prepare_call(self, call: MetricCall) -> None:
        if self.options.auto_move and self.placement.original_device is None and self.device == CPU:
            device = next((each.device for each in trees.tensors((call.args, call.kwargs)) if not each.is_cpu), None)
            if device is not None and device.type != "meta":
                self._auto_move(device)
        self.undo_casts()

    def are_states_placed(self, device: torch.device, check_lists: bool) -> bool:
        return states.are_placed(self.metric, device, self.min_dtype, check_lists)

    def place_states(self, were_loaded: bool = False) -> None:
        target = self.device
        device = target if self.decide_fallback(target) is None else CPU
        if device.type == "meta":
            return
        min_dtype = self.min_dtype if fits(self.min_dtype or torch.float32, device) else torch.float32
        self.stock_dtypes.note_before_widening(self.metric, widening.WIDER[min_dtype])
        origins, dtypes = states.place(self.metric, device, min_dtype, were_loaded)
        if origins and device == target:
            message = f"Moved states from {', '.join(sorted(origins))} to {device}, where the metric is."
            self.emit(Code.STATES_MOVED, device, message)
        if dtypes:
            self.emit_upcast(f"Widened its states from {', '.join(sorted(map(dtype_name, dtypes)))}", device)

    def move_states_to_cpu(self) -> None:
        for member in states.family(self.metric):
            adapter = adapter_of(member)
            if adapter is not None:
                adapter.stock_dtypes.note_before_widening(member, widening.WIDER[adapter.min_dtype])
            states.place(member, CPU, None if adapter is None else adapter.min_dtype)

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(slot for each in states.family(self.metric) for slot in (tm_compat.buffers(each), vars(each)))

    @contextlib.contextmanager
    def copied_to_cpu(self, with_states: bool, results_stay: bool) -> Iterator[Callable[[object], object]]:
        widen = self.min_dtype is not None
        with TemporaryCopy(
            self.metric, self.parameters, to_cpu=True, widen=widen, with_states=with_states, results_stay=results_stay
        ) as copy:
            yield copy.carry_back

    def with_network_ready(self, device: torch.device) -> AbstractContextManager[object]:
        if not self._network_needs_a_copy(device):
            return contextlib.nullcontext()
        return TemporaryCopy(
            self.metric, self.parameters, to_cpu=device.type == "cpu", widen=self.min_dtype is not None
        )

    def _network_needs_a_copy(self, device: torch.device) -> bool:
        """Return whether the metric's network is in 16 bits, which gets an event, or is not on the call's CPU."""
        for tensor in states.network_tensors(self.metric):
            if self.min_dtype is not None and tensor.dtype in widening.WIDER[torch.float32]:
                self.emit_upcast(f"Ran its network on a copy widened from {dtype_name(tensor.dtype)}", device)
                return True
            if device.type == "cpu" and not tensor.is_cpu:
                return True
        return False
