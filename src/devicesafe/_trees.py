"""Walking the containers that batches are made of."""

from __future__ import annotations

import collections
import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from devicesafe._errors import InputError

MAX_DEPTH = 100

ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None), torch.dtype, torch.device, range})
_PLAIN = frozenset({dict, list, tuple})
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.nn.Module, enum.Enum, str, bytes)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)


class Mapper:
    """Applies `fn` to each tensor, once however often it appears, and rebuilds only the containers that change."""

    def __init__(self, fn: Callable[[Tensor], Tensor]) -> None:
        self._fn = fn
        self._done: dict[int, tuple[Any, Any]] = {}  # holds each original, so that its id is not reused
        self._open: set[int] = set()
        self._path: list[Any] = []

    def __call__(self, node: Any) -> Any:
        if type(node) in ATOMS:
            return node
        key = id(node)
        if key in self._done:
            return self._done[key][1]
        if isinstance(node, Tensor):
            result = self._fn(node)
        elif key in self._open:
            if not _is_container(node):
                return node  # a reference back to an owner, which many objects keep
            raise InputError(f"The batch is cyclic: {self._where()} contains itself. Remove the cycle.")
        elif len(self._path) >= MAX_DEPTH:
            raise InputError(f"The batch is nested too deep, past {MAX_DEPTH} levels, at {self._where()}. Flatten it.")
        else:
            self._open.add(key)
            result = self._rebuild(node)
            self._open.remove(key)
        self._done[key] = (node, result)
        return result

    def other(self, node: Any) -> Any:
        """Map an object that is no standard container, through its attributes."""
        changes = self._changes(attributes(node).items()) if is_record(node) or holds_tensors(node) else None
        if not changes:
            return node
        clone = copy.copy(node)
        for name, value in changes.items():
            object.__setattr__(clone, name, value)
        return clone

    def _rebuild(self, node: Any) -> Any:
        if isinstance(node, Mapping):
            changes = self._changes(node.items())
            return _new_mapping(node, changes) if changes else node
        if isinstance(node, _COLLECTIONS):
            # A PackedSequence's batch_sizes must stay on the CPU.
            skip = 1 if isinstance(node, PackedSequence) else None
            changes = self._changes(item for item in enumerate(node) if item[0] != skip)
            return _new_collection(node, [changes.get(i, old) for i, old in enumerate(node)]) if changes else node
        return node if isinstance(node, _NOT_DATA) else self.other(node)

    def _changes(self, items: Any) -> dict[Any, Any]:
        changes = {}
        for key, old in items:
            if type(old) not in ATOMS:
                self._path.append(key)
                new = self(old)
                self._path.pop()
                if new is not old:
                    changes[key] = new
        return changes

    def _where(self) -> str:
        return "batch" + "".join(f"[{key!r}]" for key in self._path[:6]) + ("..." if len(self._path) > 6 else "")


class Unusual(Exception):
    """A tree holds something that only a Mapper can deal with."""


def plain_tensors(node: Any, found: list[Tensor] | None = None, depth: int = 8) -> list[Tensor]:
    """The tensors in shallow dicts, lists and tuples, with repeats. It takes a fraction of a Mapper's time."""
    found = [] if found is None else found
    for item in node.values() if type(node) is dict else node:
        kind = type(item)
        if kind is Tensor:
            found.append(item)
        elif kind not in ATOMS:
            if not depth or not (kind in _PLAIN or _is_plain_namedtuple(kind)):
                raise Unusual
            plain_tensors(item, found, depth - 1)
    return found


def replace_plain(node: Any, changes: dict[int, Any]) -> Any:
    """A tree that `plain_tensors` takes, with `changes` made by id. Rebuilt containers are added to them."""
    kind, built = type(node), None
    for key, old in node.items() if kind is dict else enumerate(node):
        if type(old) not in ATOMS:
            new = changes.get(id(old))
            if new is None:
                new = old if type(old) is Tensor else replace_plain(old, changes)
            if new is not old:
                if built is None:
                    built = node.copy() if kind is dict else list(node)
                built[key] = new
    if built is None:
        return node
    changes[id(node)] = built = built if kind is dict or kind is list else tuple.__new__(kind, built)
    return built


def _is_plain_namedtuple(kind: type) -> bool:
    return kind.__base__ is tuple and "_fields" in kind.__dict__ and not kind.__dictoffset__


def map_tensors(tree: Any, fn: Callable[[Tensor], Tensor]) -> Any:
    """`tree` with `fn` applied to its tensors. The input is never changed, and comes back itself if nothing is."""
    return Mapper(fn)(tree)


def tensors(tree: Any) -> list[Tensor]:
    """The distinct tensors of `tree`, in order."""
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(tree, collect)
    return found


def named_tensors(tree: Any, root: str) -> dict[str, Tensor]:
    """The distinct tensors of `tree` by their paths, such as `output.logits` and `output[0]`."""
    found: dict[str, Tensor] = {}

    def collect(tensor: Tensor) -> Tensor:
        steps = (f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]" for key in mapper._path)
        found[root + "".join(steps)] = tensor
        return tensor

    mapper = Mapper(collect)
    mapper(tree)
    return found


def attributes(node: Any) -> dict[str, Any]:
    """An object's instance attributes, slots included."""
    found = dict(getattr(node, "__dict__", ()))
    for cls in type(node).__mro__:
        if "__slots__" in vars(cls):
            for name, member in vars(cls).items():
                if isinstance(member, types.MemberDescriptorType) and hasattr(node, name):
                    found[name] = getattr(node, name)
    return found


def holds_tensors(node: Any, depth: int = 4) -> bool:
    """Whether an unknown object is part of the data, and not a tokenizer or a trainer that rides along."""
    if isinstance(node, Tensor):
        return True
    if not depth or type(node) in ATOMS or isinstance(node, (*_NOT_DATA, torch.utils.data.Dataset)):
        return False
    if isinstance(node, Mapping):
        values: Any = node.values()
    else:
        values = node if isinstance(node, _COLLECTIONS) else attributes(node).values()
        if any(isinstance(value, torch.nn.Module) for value in values):
            return False
    return any(holds_tensors(value, depth - 1) for value, _ in zip(values, range(64), strict=False))


def is_record(node: Any) -> bool:
    return dataclasses.is_dataclass(node) or isinstance(node, (types.SimpleNamespace, collections.UserList))


def _is_container(node: Any) -> bool:
    return isinstance(node, (Mapping, *_COLLECTIONS)) or is_record(node)


def _new_mapping(node: Any, changes: dict[Any, Any]) -> Any:
    if type(node) is dict:
        return {**node, **changes}
    if isinstance(node, MutableMapping):
        try:
            clone = _independent_copy(node)
            for key, value in changes.items():
                clone[key] = value
            return clone
        except (TypeError, KeyError, AttributeError, NotImplementedError, RecursionError):
            pass  # read-only after all, or an attribute-access dict that copy.copy trips over
    return type(node)({**node, **changes})


def _independent_copy(node: Any) -> Any:
    clone = copy.copy(node)
    if getattr(node, "__dict__", None) is node:  # the `self.__dict__ = self` idiom
        clone.__dict__ = clone
    elif not isinstance(node, dict):  # it keeps its items in a container that copy.copy shares
        for name, value in attributes(clone).items():
            if isinstance(value, (MutableMapping, list)):
                object.__setattr__(clone, name, copy.copy(value))
    return clone


def _new_collection(node: Any, items: list[Any]) -> Any:
    cls = type(node)
    if cls in (list, tuple, set, frozenset):
        return cls(items)
    if isinstance(node, (list, collections.deque)):
        clone: Any = copy.copy(node)
        clone.clear()
        clone.extend(items)
        return clone
    try:
        # Not the class's constructor, whose arguments are its own business.
        clone = tuple.__new__(cls, items)
    except TypeError:  # torch.return_types, and sets
        return cls(items)
    if hasattr(node, "__dict__"):
        vars(clone).update(vars(node))
    return clone
