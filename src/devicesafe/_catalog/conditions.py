"""The `when` of a rule: a small Python-like expression over an op's arguments.

Only the syntax, functions and attributes listed here are accepted, so a rule file cannot run code.
"""

from __future__ import annotations

import ast
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FrameType

import torch

from devicesafe._compat import arithmetic
from devicesafe._errors import InputError
from devicesafe._text import brief, dtype_name, suggest

MAX_LENGTH = 600
_DTYPE_NAMES = {value: dtype_name(value) for value in vars(torch).values() if isinstance(value, torch.dtype)}


class ConditionError(Exception):
    """A condition cannot be evaluated, as when it compares a shape with a number."""


class TensorFacts:
    """What a condition may ask about a tensor. Nothing here reads its values."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __getattr__(self, name: str) -> object:
        return _FACTS[name](self._tensor)


_FACTS: dict[str, Callable[[torch.Tensor], object]] = {
    "dtype": lambda t: _DTYPE_NAMES[t.dtype],
    "floating": lambda t: t.is_floating_point(),
    "device": lambda t: t.device.type,
    "ndim": lambda t: t.dim(),
    "shape": lambda t: tuple(t.shape),
    "numel": lambda t: t.numel(),
    "itemsize": lambda t: t.element_size(),
    "strides": lambda t: t.stride(),
    "offset": lambda t: t.storage_offset(),
    "contiguous": lambda t: t.is_contiguous(),
    "channels_last": lambda t: not t.is_contiguous() and t.is_contiguous(memory_format=torch.channels_last),
    "expanded": lambda t: any(stride == 0 and size > 1 for stride, size in zip(t.stride(), t.shape, strict=True)),
    "requires_grad": lambda t: t.requires_grad,
}


def _called_from(function: str) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


_FUNCTIONS: dict[str, Callable[..., object]] = {
    **{fn.__name__: fn for fn in (len, min, max, sum, abs, any, all, math.prod)},
    "called_from": _called_from,
    "number": lambda value: isinstance(value, (int, float)),
    "autocast": arithmetic.is_autocast_enabled,
    "deterministic": torch.are_deterministic_algorithms_enabled,
    "onednn": lambda: torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled,
}
_SYNTAX = (
    *(ast.Expression, ast.BoolOp, ast.UnaryOp, ast.BinOp, ast.Compare, ast.IfExp, ast.Call, ast.Attribute),
    *(ast.Subscript, ast.Slice, ast.Name, ast.Constant, ast.Tuple, ast.List, ast.GeneratorExp, ast.comprehension),
    *(ast.boolop, ast.cmpop, ast.expr_context, ast.Not, ast.USub),
    *(ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.Pow),
)


class Condition:
    """A checked and compiled `when`. `names` are the op's arguments that it reads; `x` is the first tensor."""

    def __init__(self, text: str) -> None:
        self.text = " ".join(text.split())
        if len(self.text) > MAX_LENGTH:
            raise InputError(f"is longer than {MAX_LENGTH} characters. Split the rule.")
        try:
            tree = ast.parse(self.text, mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError(f"is not a valid expression ({getattr(error, 'msg', error)}).") from None
        nodes = list(ast.walk(tree))
        for node in nodes:
            _check(node)
        called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
        names = [node for node in nodes if isinstance(node, ast.Name) and id(node) not in called]
        self.names = {n.id for n in names} - {n.id for n in names if isinstance(n.ctx, ast.Store)} - {"x"}
        # Functions get names of their own, since ops have arguments called `min` and `max`.
        for node in nodes:
            if isinstance(node, ast.Name) and id(node) in called:
                node.id = f"_{node.id}"
        self._code = compile(tree, "<when>", "eval")

    def holds(self, arguments: Mapping[str, object]) -> bool:
        """Return whether the condition is met. It is not if it reads something that this call lacks."""
        scope = {name: _facts(arguments.get(name)) for name in self.names}
        scope["x"] = _facts(_first_tensor(arguments.values()))
        try:
            return bool(eval(self._code, _SCOPE | scope))
        except (AttributeError, IndexError):  # the argument is no tensor here, or has fewer dimensions
            return False
        except (TypeError, ValueError, ArithmeticError, RuntimeError) as error:
            if "NoneType" in str(error) or "empty" in str(error):  # the argument is None, or an empty shape
                return False
            raise ConditionError(f"`{self.text}` raised {brief(error)}") from None

    def __reduce__(self) -> tuple[object, ...]:
        return Condition, (self.text,)


_SCOPE: dict[str, object] = {"__builtins__": {}, **{f"_{name}": fn for name, fn in _FUNCTIONS.items()}}


def _check(node: ast.AST) -> None:
    if not isinstance(node, _SYNTAX):
        raise InputError(
            f"uses {type(node).__name__}, which is not allowed. Use comparisons, and, or, not, + - * // %."
        )
    if isinstance(node, ast.Name) and node.id.startswith("_"):
        raise InputError(f"uses the name {node.id!r}, which is no argument of an op.")
    if isinstance(node, ast.Attribute) and node.attr not in _FACTS:
        raise InputError(f"asks for {node.attr!r}.{suggest(node.attr, _FACTS)} A tensor has: {', '.join(_FACTS)}.")
    if isinstance(node, ast.Call) and not (isinstance(node.func, ast.Name) and node.func.id in _FUNCTIONS):
        raise InputError(f"calls {ast.unparse(node.func)}(). Functions: {', '.join(_FUNCTIONS)}.")
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
        sides = (node.left, node.right)
        if not all(isinstance(s, ast.Constant) and isinstance(s.value, int) and s.value <= 64 for s in sides):
            raise InputError("uses ** on something other than two whole numbers up to 64.")
    if isinstance(node, ast.Compare) and isinstance(node.left, ast.Attribute) and node.left.attr == "dtype":
        _check_dtypes(node)


def _check_dtypes(node: ast.Compare) -> None:
    """A misspelt dtype would make a rule that silently never fires."""
    known = sorted(_DTYPE_NAMES.values())
    for side in node.comparators:
        for item in getattr(side, "elts", [side]):
            if isinstance(item, ast.Constant) and item.value is not None and item.value not in known:
                raise InputError(
                    f"names the dtype {item.value!r}.{suggest(item.value, known)} "
                    "Write torch's full names: 'float32', 'float16', 'bfloat16', 'int64', 'bool' and so on."
                )


def _facts(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return TensorFacts(value)
    if isinstance(value, (list, tuple)):
        return tuple(_facts(item) for item in value)
    if isinstance(value, torch.dtype):
        return _DTYPE_NAMES[value]
    return value.type if isinstance(value, torch.device) else value


def _first_tensor(values: Iterable[object]) -> torch.Tensor | None:
    for value in values:
        found = _first_tensor(value) if isinstance(value, (list, tuple)) else value
        if isinstance(found, torch.Tensor):
            return found
    return None
