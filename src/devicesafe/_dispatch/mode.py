"""The dispatch mode under every watcher: it shows each op that really runs, and changes nothing itself."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from devicesafe import _compat
from devicesafe._compat import OpOverload
from devicesafe._dispatch.call import Call


class _Current(threading.local):
    """What this thread is in the middle of."""

    watch: Any = None  # the innermost watcher; it has `suspended()`
    aside = 0  # above 0 inside a metric or a check, where repairs do not apply
    handled: tuple[str, ...] = ()  # ops that a repair is already dealing with

    @contextlib.contextmanager
    def standing_aside(self) -> Iterator[None]:
        self.aside += 1
        try:
            yield
        finally:
            self.aside -= 1

    @contextlib.contextmanager
    def handling(self, op: str) -> Iterator[None]:
        outer, self.handled = self.handled, (*self.handled, op)
        try:
            yield
        finally:
            self.handled = outer


current = _Current()


class Watcher:
    """A mode that stands aside inside a wrapped metric, which decides for itself."""

    paused = False

    @contextlib.contextmanager
    def active(self: Any) -> Iterator[None]:
        outer, current.watch = current.watch, self
        try:
            with self:
                yield
        finally:
            current.watch = outer

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self.paused, current.watch = True, None
        try:
            yield
        finally:
            self.paused, current.watch = False, self


class OpMode(Watcher, _compat.TorchDispatchMode):
    supports_higher_order_operators = True

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Watch the block. Compiled functions run eagerly in it, and are compiled as before after it."""
        with _compat.force_eager(), _compat.subclasses_allowed(), super().active():
            yield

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
