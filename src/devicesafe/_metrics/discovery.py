"""Finding metrics: in submodules, and in the lists, dicts and plain objects that modules keep."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from devicesafe import _trees
from devicesafe._compat import metrics as tm

_PLAIN_DEPTH = 6  # of containers and objects, below a module
_LONG = 256  # a container with no metric among its first items is taken for data
_FOREIGN = ("torch.", "numpy", "pandas", "logging", "threading", "transformers.", "tokenizers", "datasets.")
_FRAMEWORKS = ("lightning.", "pytorch_lightning.", "lightning_fabric.", "composer.")
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.Tensor, torch.utils.data.Dataset)
_MODULE_PARTS = frozenset(vars(torch.nn.Module()))


@dataclasses.dataclass(frozen=True, eq=False)
class Found:
    metric: tm.Metric | tm.MetricCollection
    path: str
    registered: bool  # reached through submodules alone, so that its owner moves it


def find(roots: Mapping[str, Any]) -> list[Found]:
    """Each Metric and MetricCollection under `roots`, once, by its shortest path through submodules if it has one."""
    found: list[Found] = []
    seen: set[int] = set()
    queue = collections.deque((root, path, True, 0) for path, root in roots.items())
    later: collections.deque[tuple[Any, str, bool, int]] = collections.deque()
    while queue or later:
        node, path, registered, depth = (queue or later).popleft()
        if id(node) in seen or (isinstance(node, tm.Metric) and tm.is_internal(node)):
            continue
        seen.add(id(node))
        if isinstance(node, (tm.Metric, tm.MetricCollection)):
            found.append(Found(node, path or type(node).__name__, registered))
            path = found[-1].path if isinstance(node, tm.Metric) else path
        if isinstance(node, torch.nn.Module):
            depth = 0
            queue.extend((child, _join(path, name), registered, 0) for name, child in node.named_children())
        if depth < _PLAIN_DEPTH:
            later.extend((part, _join(path, name), False, depth + 1) for name, part in _parts(node) if _may_hold(part))
    return found


def _join(path: str, name: object) -> str:
    if name == "_orig_mod":  # torch.compile's wrapper
        return path
    return f"{path}.{name}" if path else str(name)


def _may_hold(node: Any) -> bool:
    if type(node) in _trees.ATOMS or isinstance(node, _CODE):
        return False
    return isinstance(node, torch.nn.Module) or not str(type(node).__module__).startswith(_FOREIGN + _FRAMEWORKS)


def _parts(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, torch.nn.Module):
        states = tm.defaults(node) if isinstance(node, tm.Metric) else ()
        return [item for item in vars(node).items() if item[0] not in _MODULE_PARTS and item[0] not in states]
    if not isinstance(node, (dict, collections.UserDict, list, tuple, set, frozenset, collections.deque)):
        try:
            return _trees.attributes(node).items()
        except Exception:  # a proxy, or a lazy object that is not ready
            return ()
    items = iter(node.items() if isinstance(node, Mapping) else enumerate(node))
    first = list(itertools.islice(items, _LONG))
    if len(node) <= _LONG or any(isinstance(value, torch.nn.Module) for _, value in first):
        return [*first, *items]
    return first[:4]
