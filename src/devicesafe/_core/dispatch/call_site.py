"""Where an op comes from: its module, its phase, and the user's line."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Literal

import torch
from torch import nn
from torch.autograd.graph import Node

from devicesafe._core.compat import autograd, devices, modules
from devicesafe._core.dispatch.call import Call
from devicesafe._core.events.event import LayerPath

StepPhase = Literal["forward", "backward", "optimizer"]

_OURS = str(Path(__file__).parents[2]) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_FIRST_FOLDER = os.path.join(os.environ.get("PWD", ""), "")  # `getcwd` raises in a folder that has been deleted
_MODULE_FRAMES = frozenset({modules.CALL_FRAME, "forward"})
_TRAINERS = (
    *("lightning.", "pytorch_lightning.", "lightning_fabric.", "composer.trainer.", "composer.core."),
    *("transformers.trainer", "accelerate.", "ignite.engine."),
)
_MAX_ROOTS = 16
_MAX_NODES = 200_000


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def running_modules() -> list[nn.Module]:
    """List the modules whose forward is running, innermost first."""
    found: list[nn.Module] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:  # not `_frames`, since this runs for each op of a watched step
        if frame.f_code.co_name in _MODULE_FRAMES:
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) and not (found and found[-1] is owner):
                found.append(owner)
        frame = frame.f_back
    return found


def is_inside(objects: Mapping[int, object]) -> bool:
    """Return whether a method of one of `objects`, which are keyed by id, is running."""
    if not objects:
        return False
    methods = (frame for frame in _frames() if frame.f_code.co_varnames[:1] == ("self",))
    return any(id(frame.f_locals.get("self")) in objects for frame in methods)


def stepping_optimizer() -> torch.optim.Optimizer | None:
    """Return the optimizer whose own step is running. A closure that it calls is not its own."""
    for frame in _frames():
        name = frame.f_code.co_name
        if name in ("closure", "backward", modules.CLOSURE_FRAME, modules.CALL_FRAME):
            return None
        if name == "step" and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer):
            return frame.f_locals["self"]
    return None


@functools.lru_cache(maxsize=4096)
def author_of(file: str) -> Literal["torch or devicesafe", "library", "user"]:
    if file.startswith((_OURS, _TORCH, "<frozen")):
        return "torch or devicesafe"
    return "library" if file.startswith(INSTALLED) else "user"


def _line_of(frame: FrameType | None) -> str | None:
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def user_line() -> str | None:
    """Return `file:line` of the innermost frame in the user's own code, or else in a library other than torch."""
    library = None
    for frame in _frames():
        author = author_of(frame.f_code.co_filename)
        if author == "user":
            return _line_of(frame)
        if library is None and author == "library":
            library = frame
    return _line_of(library)


def innermost_line() -> str | None:
    """Return `file:line` of the innermost frame outside torch, which may be in a model that a library defines."""
    frames = (frame for frame in _frames() if author_of(frame.f_code.co_filename) != "torch or devicesafe")
    return _line_of(next(frames, None))


def is_trainers(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_TRAINERS)


def frame_to_mend(stack: Iterable[tuple[FrameType, int]]) -> tuple[FrameType | None, int]:
    """Pick from frames and their lines, innermost first: the user's own; or a library's, if a trainer calls that."""
    library: tuple[FrameType | None, int] = (None, 0)
    for frame, number in stack:
        author = author_of(frame.f_code.co_filename)
        if author == "user":
            return frame, number
        if author == "library":
            if not is_trainers(frame):
                library = library if library[0] is not None else (frame, number)
            elif library[0] is not None:
                break
    return library


def line_to_mend() -> str:
    """Return `file:line` of the frame of this thread's that the user should look at."""
    frame, _ = frame_to_mend((frame, 0) for frame in _frames())
    return "an unknown line" if frame is None else short_line(frame)


def short_line(frame: FrameType, number: int | None = None) -> str:
    return f"{short_path(frame.f_code.co_filename)}:{number or frame.f_lineno}"


@functools.lru_cache(maxsize=4096)
def short_path(file: str) -> str:
    """Return a file's path from the folder that the run began in, or from that of installed packages."""
    return min((file.removeprefix(folder) for folder in (*INSTALLED, _FIRST_FOLDER)), key=len)


def path_of(module: nn.Module, root: nn.Module) -> str | None:
    name = next((name for name, each in root.named_modules() if each is module), None)
    return None if name is None else ".".join(part for part in name.split(".") if part != modules.COMPILED_CHILD)


@dataclasses.dataclass(frozen=True)
class CallSite:
    """Where an op ran. For a backward op, that is where its forward ran."""

    phase: StepPhase
    module: nn.Module | None = None
    outermost: nn.Module | None = None
    line: str | None = None
    label: str = "model"  # for want of a module
    innermost_line: str | None = None  # in a module, which a library may define
    line_to_mend: str | None = None  # only where a function mode has noted the node

    def identity(self, call: Call) -> int:
        """Return a number that tells apart the layers, or the parameters, that make calls of one shape."""
        return devices.address(call.tensors[0]) if self.phase == "optimizer" and call.tensors else id(self.module)


class CallSiteTracker:
    """Follows one step, to give each op its call site and each call site its name."""

    def __init__(self, model: nn.Module | None) -> None:
        self._roots = {} if model is None else {id(model): model}
        self._forward_sites: dict[int, CallSite] = {}  # by the number of the autograd node

    def site_of(self, call: Call) -> CallSite:
        """Locate the call that is running. However many checks ask, the stack is walked once."""
        if call.site is None:
            call.site = self.locate()
        return call.site

    def locate(self) -> CallSite:
        """Return the site of the op that is running, and remember it for that op's backward."""
        node = autograd.current_node()
        # In the backward pass, a module runs only with gradients on, when a checkpoint computes it again.
        running = running_modules() if node is None or torch.is_grad_enabled() else []
        if node is not None and not running:
            site = self._forward_sites.get(autograd.sequence_number(node), CallSite("backward", label=node.name()))
            return dataclasses.replace(site, phase="backward")
        if running:
            site = CallSite("forward", running[0], running[-1], user_line(), innermost_line=innermost_line())
            if len(self._roots) < _MAX_ROOTS:
                self._roots.setdefault(id(running[-1]), running[-1])
        elif (optimizer := stepping_optimizer()) is not None:
            return CallSite("optimizer", line=user_line(), label=type(optimizer).__name__)
        else:
            site = CallSite("forward", line=user_line())
        if torch.is_grad_enabled() and node is None:
            if len(self._forward_sites) > _MAX_NODES:
                self._forward_sites.clear()
            self._forward_sites.setdefault(autograd.last_sequence_number(), site)
        return site

    def note_nodes_after(self, number: int) -> None:
        """Remember the site of the function that has just run, for the autograd nodes that it has made."""
        made = range(number + 1, autograd.last_sequence_number() + 1)
        if made and autograd.current_node() is None and len(self._forward_sites) < _MAX_NODES:
            site, running = CallSite("forward", line_to_mend=line_to_mend()), running_modules()
            if running:
                site = dataclasses.replace(site, module=running[0], outermost=running[-1])
            self._forward_sites.update(dict.fromkeys(made, site))

    def forget_nodes(self) -> None:
        self._forward_sites.clear()

    def name(self, site: CallSite, call: Call | None = None) -> str:
        """Return the module's path. For an optimizer's `call`, return that of the parameter's module, if it is one."""
        roots = list(self._roots.values())
        if site.outermost is not None:
            roots.append(site.outermost)
        module = site.module
        if site.phase == "optimizer" and call is not None:
            module = _owner_of(site.identity(call), roots)
        if module is None:
            return site.label
        return _named(module, next((path for root in roots if (path := path_of(module, root))), None))


def _named(module: nn.Module, path: str | None) -> str:
    if not path:
        return type(module).__name__
    name = LayerPath(path)
    name.layer = type(module).__name__
    return name


def _owner_of(address: int, roots: list[nn.Module]) -> nn.Module | None:
    for module in (each for root in roots for each in root.modules()):
        ordinary = (parameter for parameter in module.parameters(recurse=False) if type(parameter) is nn.Parameter)
        if any(each.layout is torch.strided and devices.address(each) == address for each in ordinary):
            return module
    return None


_MAX_DEPTH = 3  # nodes between a layer's op and its parameter, such as a transpose and a cast


def name_of(tracker: CallSiteTracker, site: CallSite, model: nn.Module | None, call: Call | None = None) -> str:
    node = autograd.current_node()
    if site.phase != "backward" or site.module is not None or node is None or site.label != node.name():
        return tracker.name(site, call)
    if model is not None and (owner := _owner_of_parameters(node, model)) is not None:
        return _named(owner, path_of(owner, model))
    return "backward of " + re.sub(r"Backward\d*$", "", node.name())


def _owner_of_parameters(node: Node, model: nn.Module) -> nn.Module | None:
    """Return the module whose parameters are the direct inputs of the node."""
    nodes = [node]
    for _ in range(_MAX_DEPTH):
        nodes = [following for each in nodes for following, _ in each.next_functions if following is not None]
        leaves = {id(each.variable) for each in nodes if hasattr(each, "variable")}
        for module in model.modules() if leaves else ():
            if any(id(parameter) in leaves for parameter in module.parameters(recurse=False)):
                return module
        nodes = [each for each in nodes if len(each.next_functions) == 1]
    return None
