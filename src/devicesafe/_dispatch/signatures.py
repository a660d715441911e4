"""Which calls of a metric, or which steps, are new enough to be watched. Shapes and modes change the ops that run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from devicesafe import _trees
from devicesafe._dispatch.call import Signature

EXACT_COMPARED = 8  # signatures that are compared with the CPU one by one; after them, one for each size class
EXACT_MATCHED = 256  # the same, for matching against the catalogue, which costs no transfer
MAX_CLASSES = 256


def signature(inputs: Iterable[object]) -> Signature:
    """Return what decides a call's ops, short of its values: shapes, dtypes, flags and torch's modes."""
    parts: list[object] = [torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled()]
    for value in inputs:
        if isinstance(value, Tensor):
            parts.append(_layout(value))
        elif type(value) in _trees.ATOMS:
            parts.append(value if isinstance(value, bool) else type(value))
        else:
            parts += dict.fromkeys(map(_layout, _trees.tensors(value)))
    return tuple(parts)


def _layout(tensor: Tensor) -> Signature:
    if tensor.is_nested or tensor.layout is not torch.strided:
        return (torch.Size(), tensor.dtype, tensor.layout)
    return (tensor.shape, tensor.dtype, tensor.is_contiguous())


def size_class(exact: Signature) -> Signature:
    """Round the sizes in a signature up to powers of two."""

    def rounded(shape: torch.Size, *rest: object) -> Signature:
        return (*((size - 1).bit_length() for size in (*shape, shape.numel())), *rest)

    return tuple(dict.fromkeys(rounded(*part) if isinstance(part, tuple) else part for part in exact))


class SeenSignatures:
    """The signatures that something has been watched on. Its memory is bounded."""

    def __init__(self) -> None:
        self.done: set[Signature] = set()
        self._classes: set[Signature] = set()
        self._tries: Counter[Signature] = Counter()

    @property
    def is_full(self) -> bool:
        return len(self._classes) >= MAX_CLASSES

    def wants_matching(self, exact: Signature) -> bool:
        """Return whether the ops of a call with this signature should be matched against the rules."""
        return exact not in self.done and (len(self.done) < EXACT_MATCHED or self._is_new_class(exact))

    def wants_comparing(self, exact: Signature) -> bool:
        """Return whether they should also be compared with the CPU."""
        return exact not in self.done and (len(self.done) < EXACT_COMPARED or self._is_new_class(exact))

    def _is_new_class(self, exact: Signature) -> bool:
        return not self.is_full and size_class(exact) not in self._classes

    def count(self, exact: Signature, tries: int = 1) -> None:
        """Count a watched call. The signature is done after `tries` of them."""
        kind = size_class(exact)
        self._tries[kind] += 1
        if self._tries[kind] >= tries:
            del self._tries[kind]
            self._classes.add(kind)
            if len(self.done) < EXACT_MATCHED + MAX_CLASSES:
                self.done.add(exact)
