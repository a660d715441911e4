"""Seeing every element of an in-place op whose arguments are too large to keep a copy of.

Before the op runs, it is run on copies of one tile at a time, and only the sums of short blocks are kept.
"""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from devicesafe._core.dispatch.call import Call, Kernel, tensors_in
from devicesafe._core.text import percent
from devicesafe._verify import device_limits, scan, tolerance
from devicesafe._verify.slices import Part, Slicer
from devicesafe._verify.verdict import Verdict

_MAX_BLOCKS = 1 << 21  # in all, for 16 MiB of sums
_LEAST_BLOCK = 64  # elements
_LEAST_ALLOWED = 1e-4  # of the size of a block's terms


@dataclasses.dataclass(frozen=True)
class _Expected:
    tensor: Tensor  # a tile of an argument, which the op is about to write to
    sums: Tensor
    allowed: Tensor


class Digests:
    """Make it before the members of an elementwise call run, and ask for its `verdict` afterwards."""

    def __init__(self, members: list[Call], kernel: Kernel) -> None:
        total = sum(tensor.numel() for member in members for tensor in member.written)
        self._block = max(_LEAST_BLOCK, total // _MAX_BLOCKS)
        self._expected: list[_Expected] = []
        self.deadline, elements = device_limits.Deadline(), device_limits.tile_elements(members[0].device)
        for member in members:
            slicer = Slicer(member)
            for cut in slicer.cuts():
                for tile in self.deadline.within(slicer.tiles(cut.axes, Part({}, cut), elements)):
                    self._expect(member, tile, kernel)

    def _expect(self, member: Call, tile: Part, kernel: Kernel) -> None:
        piece = scan.with_own_outputs(tile.inputs(member, Tensor.contiguous))
        kernel(piece)
        for view, right in zip(tile.outputs(member, None, Tensor.detach), tensors_in(piece.outputs(None)), strict=True):
            if isinstance(view, Tensor) and view.is_floating_point() and view.dim() > 0:
                share = max(_LEAST_ALLOWED, tolerance.epsilon(view.dtype))
                old = self._sums(view.abs()).nan_to_num(0, 0)  # it may be memory that nobody has written
                self._expected.append(_Expected(view, self._sums(right), (self._sums(right.abs()) + old) * share))

    def _sums(self, tensor: Tensor) -> Tensor:
        flat = tensor.reshape(-1)
        whole = len(flat) - len(flat) % self._block
        sums = flat[:whole].view(-1, self._block).sum(1, dtype=torch.float32)
        return sums if whole == len(flat) else torch.cat([sums, flat[whole:].sum(0, True, dtype=torch.float32)])

    def verdict(self) -> Verdict:
        for expected in self._expected:
            off = (self._sums(expected.tensor) - expected.sums).abs()
            limit = expected.allowed + self._block * torch.finfo(expected.tensor.dtype).tiny
            is_wrong = ~(off <= limit) & limit.isfinite()
            if is_wrong.any():
                times = float((off / limit)[is_wrong].nan_to_num(torch.inf, torch.inf).max())
                share = max(_LEAST_ALLOWED, tolerance.epsilon(expected.tensor.dtype))
                note = (
                    f"some of its values are {percent(times * share)} off what the same op gives on a small part of "
                    f"its arguments, where the limit is {percent(share)}"
                )
                return Verdict("fault", times, 1.0, note, times * share)
        return Verdict("ok", is_all_zeros=True)  # the samples say whether there was more than zeros
