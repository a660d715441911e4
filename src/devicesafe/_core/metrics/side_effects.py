"""Whether a metric's call may be run twice: only if all that it changes is its states, which can be put back.

This goes by a list of what is known to be harmless. A doubt holds the second run back, and changes no value.
"""

from __future__ import annotations

import dataclasses
import dis
import enum
import functools
import inspect
import types
from collections.abc import Iterator

from torch import Tensor, nn

from devicesafe._core import trees
from devicesafe._core.compat import modules
from devicesafe._core.compat import torchmetrics as tm_compat
from devicesafe._core.compat.torchmetrics import Metric
from devicesafe._core.metrics import discovery
from devicesafe._core.metrics.subclasses import stock_class

_FRAMEWORKS = frozenset({"torch", "torchmetrics", "abc", "builtins"})
_ONLY_COMPUTE = _FRAMEWORKS | {"math", "numpy", "scipy", "sklearn", "einops", "typing", "warnings", "itertools"}
# The parts of those packages that draw from a stream which is not rewound, reach other ranks, or write somewhere.
_ACTING_MODULES = ("torch.distributed", "torch.autograd", "torch.serialization", "numpy.random")
_ACTING_NAMES = frozenset({"random", "distributed", "autograd", "backward", "register_hook", "save", "print", "open"})
_WRITING_NAMES = ("save", "write", "tofile", "dump", "memmap", "to_csv")  # and those that begin so
_OURS = frozenset({"update", "compute", "_devicesafe"})


def can_run_twice(metric: Metric) -> bool:
    if is_frameworks(stock_class(metric)) and not tm_compat.children(metric):
        return _is_harmless(metric)
    return all(_is_harmless(found.metric) for found in discovery.find({"": metric}))


def _is_harmless(metric: object) -> bool:
    if isinstance(metric, tm_compat.MetricCollection):
        return True
    if not isinstance(metric, Metric):
        return False
    cls = stock_class(metric)
    methods = (inspect.unwrap(getattr(metric, name)) for name in ("update", "compute"))
    if not has_harmless_code(cls) or not all(inspect.ismethod(method) for method in methods):
        return False
    skipped = _OURS | tm_compat.base_attributes() | tm_compat.defaults(metric).keys()
    held = [value for name, value in vars(metric).items() if name not in skipped]
    parts = list(tm_compat.children(metric).values())
    if not is_frameworks(cls):  # a network may have hooks, batch norms, or a share in the model
        return not parts and all(map(_is_plain_data, held))
    others = (part for part in parts if isinstance(part, nn.Module) and not isinstance(part, Metric))
    networks = (each for part in others for each in part.modules())
    is_any_training = any(each.training and next(each.parameters(False), None) is not None for each in networks)
    return not is_any_training and all(_is_harmless_name(value, set()) for value in held if inspect.isroutine(value))


def can_compute_twice(metric: Metric) -> bool:
    """Return whether `compute`, with the methods that it calls and the attributes that they name, only computes."""
    cls, seen, waiting = stock_class(metric), {"compute"}, ["compute"]
    own = {**vars(metric), **tm_compat.children(metric)}
    skipped = _OURS | tm_compat.base_attributes() | tm_compat.defaults(metric).keys()
    while waiting:
        name = waiting.pop()
        if name in own and name not in skipped and not _is_plain_data(own[name]):
            return False
        for member in (vars(base).get(name) for base in cls.__mro__ if not is_frameworks(base)):
            function = getattr(member, "__func__", None) or getattr(member, "fget", member)
            if inspect.isfunction(function):
                if not _is_harmless_name(function, set()):
                    return False
                names = {each for code in _with_nested(function.__code__) for each in code.co_names} - seen
                seen, waiting = seen | names, [*waiting, *names]
    return inspect.ismethod(inspect.unwrap(metric.compute))


def is_frameworks(cls: type) -> bool:
    return _package(cls.__module__) in _FRAMEWORKS


@functools.lru_cache(maxsize=1024)
def has_harmless_code(cls: type) -> bool:
    """Return whether the methods that the user has written for the class name nothing outside it that can change."""
    for base in cls.__mro__:
        for name, member in {} if is_frameworks(base) else vars(base).items():
            function = getattr(member, "__func__", None) or getattr(member, "fget", member)
            if inspect.isfunction(function) and name != "__init__" and not _is_harmless_name(function, set()):
                return False
    return True


def _is_plain_data(value: object) -> bool:
    """A container must be flat, so that a copy of it shows whether a call has changed it."""
    if type(value) in (list, tuple, set, frozenset, dict):
        items = value.values() if isinstance(value, dict) else value
        return all(type(item) in trees.ATOMS for item in items)  # type: ignore[attr-defined]
    return isinstance(value, Tensor) or _is_harmless_name(value, set())


def _is_harmless_name(value: object, seen: set[object]) -> bool:
    """Return whether code may call or read this value, which a global or a variable of a closure holds."""
    if type(value) in trees.ATOMS or isinstance(value, enum.Enum):
        return True
    if isinstance(value, type):  # to make a Path or a writer is the first step to a side effect
        holds_data = issubclass(value, (nn.Module, enum.Enum, BaseException, tuple, dict, list))
        return holds_data or dataclasses.is_dataclass(value) or _only_computes(value.__module__)
    if isinstance(value, (tuple, frozenset)):
        return all(_is_harmless_name(item, seen) for item in value)
    if isinstance(value, types.ModuleType):
        return _only_computes(value.__name__)
    if inspect.ismethod(value) or not callable(value):
        return False
    module = getattr(value, "__module__", None) or ""
    if inspect.isroutine(value) and _only_computes(module):
        return True
    return inspect.isfunction(value) and _is_harmless_function(value, seen)


def _is_harmless_function(function: types.FunctionType, seen: set[object]) -> bool:
    if function in seen:
        return True
    seen.add(function)
    for code in _with_nested(function.__code__):
        if not _ACTING_NAMES.isdisjoint(code.co_names) or any(
            name.startswith(_WRITING_NAMES) for name in code.co_names
        ):
            return False
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname == "STORE_GLOBAL" or (
                instruction.opname == "IMPORT_NAME" and not _only_computes(name)
            ):
                return False
            if instruction.opname == "STORE_DEREF" and name in function.__code__.co_freevars:
                return False
            if instruction.opname == "LOAD_GLOBAL" and not _is_harmless_name(function.__globals__.get(name), seen):
                return False
    try:
        return all(_is_harmless_name(cell.cell_contents, seen) for cell in function.__closure__ or ())
    except ValueError:  # a variable that has no value yet
        return False


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


def _only_computes(module: str) -> bool:
    return _package(module) in _ONLY_COMPUTE and not module.startswith(_ACTING_MODULES)


def _package(module: str) -> str:
    return module.partition(".")[0]


class Footprint:
    """What a call of the user's classes may change beside their states: their other attributes, and its inputs."""

    def __init__(self, metrics: list[Metric], inputs: list[Tensor]) -> None:
        self._metrics = [metric for metric in metrics if not is_frameworks(stock_class(metric))]
        self._inputs = inputs if self._metrics else []
        self._held = self._look()  # which keeps their ids from being used again
        self._marks = list(map(_mark, self._held))

    def has_changed(self) -> bool:
        """A state that has kept a gradient counts too, since a later `compute` may be trained on."""
        states = [getattr(metric, name) for metric in self._metrics for name in tm_compat.defaults(metric)]
        ends = trees.tensors([state[-1:] for state in states if isinstance(state, list)])
        return any(tensor.requires_grad for tensor in ends) or list(map(_mark, self._look())) != self._marks

    def _look(self) -> list[object]:
        found: list[object] = [*self._inputs]
        for metric in self._metrics:
            skipped = tm_compat.base_attributes() | tm_compat.defaults(metric).keys()
            for slot in (*modules.value_slots(metric), tm_compat.children(metric)):
                found += [value for name, value in slot.items() if name not in skipped]
        return found


def _mark(value: object) -> object:
    if isinstance(value, Tensor):
        return id(value), modules.version_of(value)
    return id(value), repr(value) if type(value) in (list, set, dict) else None
