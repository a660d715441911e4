"""What reads the ops of a step whose 16-bit arithmetic is looked at."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torch import Tensor

from devicesafe._checks.precision.constants import Angles
from devicesafe._checks.precision.non_finite import NonFinite, values_among
from devicesafe._checks.precision.totals import Addition, Totals
from devicesafe._core.compat import arithmetic
from devicesafe._core.dispatch.call import Call, tensors_in
from devicesafe._core.dispatch.call_site import CallSite, CallSiteTracker
from devicesafe._core.dispatch.mode import SECONDS_PER_OP, OpObserver
from devicesafe._core.finiteness import can_be_read
from devicesafe._core.op_specs import spec_of
from devicesafe._core.placement import HALVES
from devicesafe._core.torch_state import is_capturing


class StepObserver(OpObserver):
    """Until it meets a 16-bit tensor it reads nothing, unless it `reads_all`. `flush` is called on each exit."""

    def __init__(
        self, sites: CallSiteTracker, non_finite: NonFinite, totals: Totals, angles: Angles, flush: Callable[[], None]
    ) -> None:
        self._sites, self._non_finite, self.totals, self._angles, self._flush = sites, non_finite, totals, angles, flush
        self.has_met_16_bits = self.reads_all = False
        self._additions: dict[int, Addition | None] = {}  # by the id of a call that is running

    def wants(self, call: Call) -> bool:
        if not self.has_met_16_bits:
            dtypes = [call.kwargs.get("dtype"), *(tensor.dtype for tensor in call.tensors)]
            self.has_met_16_bits = any(dtype in HALVES for dtype in dtypes)
        self._non_finite.uses_16_bits = self.has_met_16_bits
        return (self.has_met_16_bits or self.reads_all) and not is_capturing()

    def on_skipped(self, name: str, why: str) -> None:
        self.has_met_16_bits = self.has_met_16_bits or arithmetic.is_autocast_enabled()  # its loss can still be read

    def on_exit(self) -> None:
        self._flush()

    def _site_of(self, call: Call) -> CallSite:
        """Return the site with the line in the model itself, which is where 16 bits must be mended."""
        site = self._sites.site_of(call)
        return dataclasses.replace(site, line=site.innermost_line or site.line)

    def before_op(self, call: Call) -> None:
        self.seconds += SECONDS_PER_OP
        site = self._site_of(call)
        self._angles.before(call, site)
        self._additions[id(call)] = self.totals.before(call, site)

    def after_op(self, call: Call, result: object) -> None:
        site, addition = self._site_of(call), self._additions.pop(id(call))
        self._non_finite.note_use(call)
        outputs = list(filter(can_be_read, tensors_in(call.outputs(result))))
        if not call.written:
            for output in outputs:
                self.totals.note_new(output)
        if spec_of(call.op).computes_nothing or not call.name.startswith("aten::"):  # a collective may not have ended
            if "empty" in call.name:
                for output in outputs:
                    self._non_finite.forget_memory(output)
            return
        if addition is not None and isinstance(result, Tensor):
            self.totals.after(addition, call, result, site, lambda: self._sites.name(site))
        self._angles.note(call, outputs, site)
        values = values_among(call, result)
        kept = set(map(id, values))
        for state in (each for each in outputs if id(each) not in kept):
            self._non_finite.forget_memory(state)  # its memory may have held another tensor
        self._non_finite.note(call, values, site, lambda part: self._sites.name(site, part))
