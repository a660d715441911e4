"""Running a graph, compiled or eager, on copies of one call's inputs."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from devicesafe._compat import arithmetic, autograd, devices, graphs, modules
from devicesafe._compat.graphs import Args, Function
from devicesafe._dispatch.call import Call
from devicesafe._dispatch.mode import OpMode
from devicesafe._torch_state import kept_random_streams, random_streams_now


@dataclasses.dataclass
class GraphResult:
    """Each dict is keyed by position: among the outputs for the first, and among the inputs for the others."""

    outputs: dict[int, Tensor]
    written: dict[int, Tensor]
    gradients: dict[int, Tensor]


class _NotingDraws(OpMode):
    def __init__(self) -> None:
        super().__init__(sees_into_metrics=True)
        self.may_have_drawn = False

    def handle(self, call: Call) -> object:
        self.may_have_drawn |= call.is_random
        return call.run()

    def note_skipped(self, name: str, why: str) -> None:
        self.may_have_drawn = True


class GraphCall:
    """One call's inputs, with the grad mode and autocast that it was made under. `devices` are all that it uses."""

    def __init__(self, args: Args, devices: Sequence[torch.device]) -> None:
        self.args = args
        self.may_draw = True  # until `draws` has shown that the graph does not
        self.tensors = {position: arg for position, arg in enumerate(args) if isinstance(arg, Tensor)}
        self.devices = list(devices) or [torch.device("cpu")]
        self.device = next((device for device in self.devices if device.type != "cpu"), self.devices[0])
        self.needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in self.tensors.values())
        self._is_grad_enabled = torch.is_grad_enabled()
        self.autocast = arithmetic.autocast_dtype(self.device.type)

    def has_aliases(self, positions: Sequence[int]) -> bool:
        """Return whether any of those inputs shares memory with another."""
        others = {id(tensor): devices.address(tensor) for tensor in self.tensors.values() if tensor.numel()}
        addresses = list(others.values())
        return any(addresses.count(devices.address(self.tensors[position])) > 1 for position in positions)

    @contextlib.contextmanager
    def same_draws(self) -> Iterator[None]:
        """Put the random streams back afterwards, so that the next run draws the same numbers.

        For a graph that draws none, that could only make another thread draw its numbers again.
        """
        with contextlib.ExitStack() as stack:
            for device in self.devices if self.may_draw or threading.active_count() == 1 else ():
                stack.enter_context(kept_random_streams(device))
            yield

    def draws(self, function: Function) -> bool:
        """Run the function forward and backward, and return whether it may have drawn random numbers."""
        noting = _NotingDraws()
        restorers = [random_streams_now(device) for device in self.devices]
        try:
            with noting.active():
                self.run(function, backward=True)
        finally:
            for restore in restorers if noting.may_have_drawn else ():
                restore()
        return noting.may_have_drawn

    def random_state(self) -> list[Tensor]:
        states = [torch.get_rng_state()]
        for device in self.devices:
            get_state = getattr(getattr(torch, device.type, None), "get_rng_state", None)
            if device.type != "cpu" and get_state is not None:
                states.append(get_state() if device.type == "mps" else get_state(device))
        return states

    def run(
        self,
        function: Function,
        *,
        backward: bool,
        shifts: Mapping[int, Tensor] | None = None,
        output_gradients: Mapping[int, Tensor] | None = None,
    ) -> GraphResult:
        """Run `function`. `shifts` are added to inputs. Without `output_gradients`, outputs get fixed random ones."""
        with graphs.kept_thread_state(), autograd.recording() if self.needs_gradient else contextlib.nullcontext():
            torch.set_grad_enabled(self._is_grad_enabled)
            leaves, copies = self._copies(shifts or {})
            versions = {position: modules.version_of(copy) for position, copy in copies.items()}
            with self._autocast():
                returned = function(*(copies.get(position, arg) for position, arg in enumerate(self.args)))
            outputs = {position: each for position, each in enumerate(returned) if isinstance(each, Tensor)}
            # Before the backward pass, in which an eager checkpoint writes a second time.
            written = {
                position: copy.detach().clone() if backward else copy.detach()
                for position, copy in copies.items()
                if modules.version_of(copy) > versions[position]
                or (not shifts and _differs(copy, self.tensors[position]))
            }
            gradients = _gradients(outputs, leaves, output_gradients) if backward and self.needs_gradient else {}
        return GraphResult(outputs if not backward else {k: v.detach() for k, v in outputs.items()}, written, gradients)

    def _autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.autocast is None or arithmetic.autocast_dtype(self.device.type) == self.autocast:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.autocast)

    def _copies(self, shifts: Mapping[int, Tensor]) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        leaves, copies, by_id = {}, {}, {}
        for position, tensor in self.tensors.items():
            if id(tensor) not in by_id:
                leaf = tensor.detach() + shifts[position] if position in shifts else tensor.detach()
                if self.needs_gradient and tensor.requires_grad:
                    leaves[position] = leaf.requires_grad_()
                by_id[id(tensor)] = _with_strides(leaf, tensor.stride())
            copies[position] = by_id[id(tensor)]
        return leaves, copies


def _with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """Copy a tensor into the layout that the graph was compiled for."""
    row = tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)] if 0 in strides else tensor
    copy = torch.empty_strided(row.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(row)
    return copy if row.shape == tensor.shape else copy.expand(tensor.shape)


def _differs(copy: Tensor, original: Tensor) -> bool:
    """Return whether it was written to. Batch norms, `.data` and inference mode leave its version as it was."""
    if torch.equal(copy, original):
        return False
    return bool(((copy != original) & (original == original)).any())


def probe_like(output: Tensor, position: int) -> Tensor:
    """Return a fixed, uneven gradient for an output. That of a plain sum vanishes behind a softmax or a norm."""
    generator = torch.Generator().manual_seed(position)
    count = min(output.numel(), 1_000_003)  # a prime, so that the repeats do not line up with the rows
    draws = (
        torch.randn(count, generator=generator, dtype=torch.float32, device="cpu").to(output.dtype).to(output.device)
    )
    return draws.repeat(-(-output.numel() // max(count, 1)))[: output.numel()].reshape(output.shape)


def _gradients(
    outputs: dict[int, Tensor], leaves: dict[int, Tensor], given: Mapping[int, Tensor] | None
) -> dict[int, Tensor]:
    roots = {position: each for position, each in outputs.items() if each.requires_grad}
    if given is None:
        given = {position: probe_like(output, position) for position, output in roots.items()}
    used = [position for position in roots if position in given]
    if not used:
        return {}
    with arithmetic.no_autocast():
        found = torch.autograd.grad(
            [roots[each] for each in used], list(leaves.values()), [given[each] for each in used], allow_unused=True
        )
    return {position: gradient for position, gradient in zip(leaves, found, strict=True) if gradient is not None}
