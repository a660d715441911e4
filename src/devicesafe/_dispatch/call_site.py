"""Where an op comes from: its module, its phase, and the user's line."""

from __future__ import annotations

import dataclasses
import os
import sys
import sysconfig
from collections.abc import Mapping
from typing import Any

import torch

from devicesafe import _compat
from devicesafe._compat import compiler
from devicesafe._dispatch.call import Call

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})


def modules() -> list[torch.nn.Module]:
    """The modules whose forward is running, innermost first."""
    found: list[torch.nn.Module] = []
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in ("_call_impl", "forward"):
            owner = frame.f_locals.get("self")
            if isinstance(owner, torch.nn.Module) and not (found and found[-1] is owner):
                found.append(owner)
        frame = frame.f_back
    return found


def is_inside(objects: Mapping[int, Any]) -> bool:
    """Whether a method of one of `objects`, which are keyed by id, is running."""
    frame: Any = sys._getframe(1) if objects else None
    while frame is not None and not (
        frame.f_code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in objects
    ):
        frame = frame.f_back
    return frame is not None


def optimizer() -> torch.optim.Optimizer | None:
    """The optimizer whose own step is running. A closure that it calls is not its own."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("closure", "_wrap_closure", "backward", "_call_impl"):
            return None
        if code.co_name == "step" and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def path_of(module: torch.nn.Module, root: torch.nn.Module) -> str | None:
    name = next((name for name, each in root.named_modules() if each is module), None)
    return name if name is None else ".".join(part for part in name.split(".") if part != "_orig_mod")


def subject(model: torch.nn.Module | None) -> str:
    """A name for whatever is running an op now."""
    if running := modules():
        path = model is not None and path_of(running[0], model)
        return path or path_of(running[0], running[-1]) or type(running[0]).__name__
    if (node := _compat.current_autograd_node()) is not None:
        return node.name()
    stepping = optimizer()
    return "model" if stepping is None else type(stepping).__name__


def user_line() -> str | None:
    """`file:line` of the innermost frame in the user's own code, or else in a library's other than torch."""
    library = None
    frame: Any = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith((_OURS, _TORCH, "<frozen")):
            if not file.startswith(_INSTALLED):
                return f"{file}:{frame.f_lineno}"
            library = library or f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return library


@dataclasses.dataclass(frozen=True)
class Place:
    """Where an op ran. For a backward op, that is where its forward ran."""

    phase: str
    module: torch.nn.Module | None = None
    outermost: torch.nn.Module | None = None
    line: str | None = None
    label: str = "model"  # for want of a module

    def identity(self, call: Call) -> int:
        """Tells apart the layers, or the parameters, that make calls of one shape."""
        return call.tensors[0].data_ptr() if self.phase == "optimizer" and call.tensors else id(self.module)


class Places:
    """Follows a step, to give each op its place and each place its name."""

    def __init__(self, model: torch.nn.Module | None) -> None:
        self._roots = {} if model is None else {id(model): model}
        self._forward: dict[int, Place] = {}
        self.met_compiled = False

    def here(self) -> Place:
        running, node = modules(), _compat.current_autograd_node()
        if node is not None and not (running and torch.is_grad_enabled()):  # else a checkpoint is being recomputed
            place = self._forward.get(_compat.sequence_number(node), Place("backward", label=node.name()))
            return dataclasses.replace(place, phase="backward")
        self.met_compiled = self.met_compiled or compiler.is_inside_compiled_function()
        stepping = None if running or node is not None else optimizer()
        if stepping is not None:
            return Place("optimizer", line=user_line(), label=type(stepping).__name__)
        place = (
            Place("forward", running[0], running[-1], user_line()) if running else Place("forward", line=user_line())
        )
        if running and len(self._roots) < 16:
            self._roots.setdefault(id(running[-1]), running[-1])
        if torch.is_grad_enabled() and node is None:
            if len(self._forward) > 200_000:
                self._forward.clear()
            self._forward.setdefault(_compat.last_sequence_number(), place)
        return place

    def end_step(self) -> None:
        self._forward.clear()

    def name(self, place: Place, call: Call) -> str:
        """The module's path; for an optimizer's op, that of the parameter's module if it can be told."""
        roots = [*self._roots.values(), *([place.outermost] if place.outermost is not None else [])]
        module = place.module
        if place.phase == "optimizer":
            pointers = {tensor.data_ptr() for tensor in call.tensors[:1]}
            owners = (each for root in roots for each in root.modules())
            module = next((m for m in owners if any(p.data_ptr() in pointers for p in m.parameters(False))), None)
        if module is None:
            return place.label
        return next((path for root in roots if (path := path_of(module, root))), None) or type(module).__name__
