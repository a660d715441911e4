"""Which calls of a metric, or which steps, are watched. Shapes and modes change the ops that run."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from devicesafe import _trees

EXACT_COMPARED = 8  # signatures that are compared with the CPU one by one; after them, one for each size class
EXACT_MATCHED = 256  # the same, for matching against the catalogue, which costs no transfer
MAX_CLASSES = 256
TRIES = 4  # for a signature on which some op gives only zeros
TRIES_ON_ZEROS = 64  # for one whose inputs are all zeros

Signature = tuple[Any, ...]


def signature(inputs: Any) -> Signature:
    """What decides a call's ops, short of its values: shapes, dtypes, flags and torch's modes."""
    parts: list[Any] = [torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled()]
    for value in inputs:
        if isinstance(value, Tensor):
            parts.append(_layout(value))
        elif type(value) in _trees.ATOMS:
            parts.append(value if isinstance(value, bool) else type(value))
        else:
            parts += dict.fromkeys(map(_layout, _trees.tensors(value)))
    return tuple(parts)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.is_nested or tensor.layout != torch.strided:
        return (torch.Size(), tensor.dtype, tensor.layout)
    return (tensor.shape, tensor.dtype, tensor.is_contiguous())


def size_class(exact: Signature) -> Signature:
    """The signature with its sizes rounded up to powers of two."""

    def rounded(shape: torch.Size, *rest: Any) -> tuple[Any, ...]:
        return (*((size - 1).bit_length() for size in (*shape, shape.numel())), *rest)

    return tuple(dict.fromkeys(rounded(*part) if isinstance(part, tuple) else part for part in exact))


class Schedule:
    """The signatures that something has been watched on. Its memory is bounded."""

    def __init__(self) -> None:
        self.done: set[Signature] = set()
        self._classes: set[Signature] = set()
        self._tries: Counter[Signature] = Counter()

    @property
    def is_full(self) -> bool:
        return len(self._classes) >= MAX_CLASSES

    def wants(self, exact: Signature) -> tuple[bool, bool]:
        """For a signature that is not done: whether to watch it, and whether to compare it with the CPU."""
        new_class = not self.is_full and size_class(exact) not in self._classes
        return new_class or len(self.done) < EXACT_MATCHED, new_class or len(self.done) < EXACT_COMPARED

    def finish(self, exact: Signature, tries: int = 1) -> None:
        """Count a watched call; the signature is done after `tries` of them."""
        kind = size_class(exact)
        self._tries[kind] += 1
        if self._tries[kind] >= tries:
            del self._tries[kind]
            self._classes.add(kind)
            if len(self.done) < EXACT_MATCHED + MAX_CLASSES:
                self.done.add(exact)
