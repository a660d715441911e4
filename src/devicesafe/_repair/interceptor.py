"""The kernels in front of single ops, and the choice of the run that gets each call that they catch."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from devicesafe import _patches
from devicesafe._compat import kernels
from devicesafe._compat.dispatcher import OpOverload
from devicesafe._dispatch.call import Call, Kernel
from devicesafe._dispatch.mode import thread_state


class Site(NamedTuple):
    """A place for a kernel: below autograd, or above it for one kind of device."""

    op: str
    autograd_device: str | None = None

    def __str__(self) -> str:
        return f"kernel in front of {self.op}" + (
            f" on {self.autograd_device}, above autograd" if self.autograd_device else ""
        )


class Client(Protocol):
    def handle(self, call: Call, kernel: Kernel, above_autograd: bool) -> object: ...

    def intercepts(self, op: str) -> bool: ...

    def set_innermost(self, is_innermost: bool) -> None:
        """Hear that another run has started inside this one, in its thread, or that all such runs have ended."""


_clients: dict[int, list[Client]] = {}  # by thread, outermost first; the thread whose run started last comes last


@contextlib.contextmanager
def serving(client: Client) -> Iterator[None]:
    """Send calls to `client` for the length of the block. Of nested blocks, only the innermost is in force."""
    thread = threading.get_ident()
    with _patches.lock:
        stack = _clients[thread] = [*_clients.pop(thread, []), client]
    try:
        client.set_innermost(True)
        if len(stack) > 1:
            stack[-2].set_innermost(False)
        yield
    finally:
        with _patches.lock:
            rest = _clients[thread] = [each for each in _clients[thread] if each is not client]
            if not rest:
                del _clients[thread]
        if rest:
            rest[-1].set_innermost(True)
        client.set_innermost(False)
        _patches.retry_removals()


def client_for(op: str | None = None) -> Client | None:
    """Return the run that is in force for this thread: its own, or else the latest that is concerned with `op`.

    The second case covers the threads of the autograd engine, and `guard()`, which holds for every thread.
    """
    if own := _clients.get(threading.get_ident()):
        return own[-1]
    others = [stack[-1] for stack in list(_clients.values()) if stack]
    return next((client for client in reversed(others) if op is None or client.intercepts(op)), None)


def acquire(site: Site) -> None:
    _patches.acquire(str(site), functools.partial(_install, site))


def release(site: Site) -> None:
    """Give up a kernel. It passes calls on until no run needs it and no thread may be in it, and is then removed."""
    _patches.release(str(site))


def _install(site: Site) -> Callable[[], bool]:
    def handler(op: OpOverload, next_kernel: kernels.NextKernel, args: kernels.Args, kwargs: kernels.Kwargs) -> object:
        client = None if thread_state.suspensions > 0 else client_for(site.op)
        if client is None:
            return next_kernel(op, args, kwargs)
        call = Call(op, args, kwargs)
        return client.handle(
            call, lambda each: next_kernel(each.op, each.args, each.kwargs), site.autograd_device is not None
        )

    return kernels.Interception(site.op, handler, site.autograd_device).remove
