"""The dispatch mode under every watcher: it shows each op that really runs, and changes nothing itself."""

from __future__ import annotations

from typing import Any

from devicesafe import _compat
from devicesafe._compat import OpOverload
from devicesafe.ops.calls import Call


class OpMode(_compat.TorchDispatchMode):
    supports_higher_order_operators = True
    paused = False

    def handle(self, call: Call) -> Any:
        """Run a call on ordinary tensors, and return its result."""
        raise NotImplementedError

    def passed_over(self, call: Call) -> None:
        """Note a call on sparse, nested, quantised or subclassed tensors, which runs as it is."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.paused or not isinstance(func, OpOverload):
            return func(*args, **(kwargs or {}))
        call = Call(func, args, kwargs)
        if not call.is_plain:
            self.passed_over(call)
            return call.run()
        if _compat.is_composite(func, call.device.type):
            # In inference mode composites arrive whole: `pad`, where rules name `constant_pad_nd`.
            with self:
                return _compat.open_composite(func, call.device.type, args, call.kwargs)
        return call.run() if call.info.is_view else self.handle(call)
