"""One run of a copy of a model, forward and backward, under one set of settings."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from devicesafe import _compat, _trees
from devicesafe._compat import compiler
from devicesafe._dispatch.call import Call
from devicesafe._dispatch.mode import OpMode
from devicesafe._errors import InputError, brief
from devicesafe._placement import Placer, host_copy, move
from devicesafe._torch_state import default_dtype, kept_random_streams
from devicesafe._verify import judge

NO_GRAD = " under no_grad"
_LAYER_SAMPLE = 4096  # elements of each layer's output that are kept
Context = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclasses.dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype | None = None
    autocast: torch.dtype | None = None
    compile: Mapping[str, Any] | None = None  # keywords for torch.compile
    contexts: tuple[Context, ...] = ()


@dataclasses.dataclass
class Outcome:
    """Host copies of a run's outputs and gradients by name, and of a sample of each layer's output."""

    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    layers: dict[str, tuple[str, Tensor]]
    drew_random: bool
    graphs: int

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {**self.outputs, **self.gradients}


@dataclasses.dataclass
class Subject:
    """What is compared. Neither the model nor the arguments are ever changed."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Callable[[Any], Tensor] | None = None
    without_dropout: bool = False

    def copy_of_model(self, settings: Settings) -> nn.Module:
        try:
            model = copy.deepcopy(self.model)
        except Exception as error:
            raise InputError(
                f"compare works on copies, and this model cannot be deep-copied ({brief(error)})."
            ) from error
        for module in list(model.modules()):
            for name, child in list(module.named_children()):
                setattr(module, name, compiler.uncompiled(child))
            if self.without_dropout and not hasattr(module, "track_running_stats"):
                if isinstance(module, nn.RNNBase):
                    module.dropout = 0.0  # cuDNN has no backward in eval mode
                else:
                    module.training = False
        model.zero_grad()
        wide = settings.dtype == torch.float64  # move first, or narrow first, so that mps never sees float64
        return (
            model.to(settings.device).to(settings.dtype) if wide else model.to(dtype=settings.dtype).to(settings.device)
        )

    def run(
        self, settings: Settings, around: Callable[[nn.Module], contextlib.AbstractContextManager[Any]] | None = None
    ) -> Outcome:
        """`around(model)` is entered for the forward and backward passes."""
        device = settings.device
        with contextlib.ExitStack() as stack:
            for context in (torch.inference_mode(False), torch.enable_grad(), kept_random_streams(device)):
                stack.enter_context(context)
            stack.enter_context(_compat.no_autocast())
            model = self.copy_of_model(settings)
            args, kwargs, leaves = self._inputs(settings)
            spare = _trees.map_tensors((args, kwargs), lambda tensor: tensor.detach().clone())
            layers = {} if settings.compile is not None else _record_layers(model)
            if settings.dtype == torch.float64:
                stack.enter_context(default_dtype(torch.float64))
            if settings.compile is not None:
                stack.enter_context(compiler.fresh_start())
            for make in settings.contexts:
                stack.enter_context(make())
            state, graphs = torch.get_rng_state(), compiler.graphs_compiled()
            with around(model) if around else contextlib.nullcontext():
                function = model if settings.compile is None else torch.compile(model, **settings.compile)
                with _autocast(settings):
                    output = function(*args, **kwargs)
                    loss = self._loss(output)
                outputs = _trees.named_tensors(output, "output")
                leaves |= {name: p for name, p in model.named_parameters() if p.requires_grad}
                self._backward(loss, outputs)
                # With no gradient to keep, both torch and the compiler choose other kernels.
                with torch.no_grad(), _autocast(settings), _compat.no_transformer_fast_path():
                    output = function(*spare[0], **spare[1])
                outputs |= {name + NO_GRAD: t for name, t in _trees.named_tensors(output, "output").items()}
            outputs |= {} if loss is None else {"loss": loss}
            return Outcome(
                {name: _host(tensor) for name, tensor in outputs.items()},
                {f"{name}.grad": _host(leaf.grad) for name, leaf in leaves.items() if leaf.grad is not None},
                layers,
                drew_random=not torch.equal(state, torch.get_rng_state()),
                graphs=compiler.graphs_compiled() - graphs,
            )

    def _inputs(self, settings: Settings) -> tuple[Any, Any, dict[str, Tensor]]:
        fresh = _trees.map_tensors((self.args, self.kwargs), lambda tensor: tensor.detach().clone())
        args, kwargs = Placer(settings.device, settings.dtype)(fresh)
        named = _trees.named_tensors(args, "input") | _trees.named_tensors(kwargs, "input")
        # Masks and targets often may not have a gradient, so only the first input gets one unasked.
        given = _trees.tensors((self.args, self.kwargs))
        wanted = [i == 0 or tensor.requires_grad for i, tensor in enumerate(given)]
        pairs = zip(named.items(), wanted, strict=False)
        leaves = {name: t.requires_grad_() for (name, t), want in pairs if want and t.is_floating_point()}
        args, kwargs = _trees.map_tensors((args, kwargs), lambda t: t.clone() if t.requires_grad else t)
        return args, kwargs, leaves

    def _loss(self, output: Any) -> Tensor | None:
        if self.loss is None:
            return None
        with _Lenient():
            loss = self.loss(output)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError("compare: loss must take the model's output, and return a tensor of one element.")
        return loss

    def _backward(self, loss: Tensor | None, outputs: dict[str, Tensor]) -> None:
        if loss is not None:
            roots, grads = [loss], [torch.ones_like(loss)]
        else:  # a fixed, uneven gradient; that of a plain sum vanishes behind a softmax or a norm
            generator = torch.Generator().manual_seed(0)
            roots = [tensor for tensor in outputs.values() if tensor.requires_grad]
            with _compat.unobserved():
                draws = (torch.randn(t.shape, generator=generator, dtype=torch.float32) for t in roots)
                grads = [move(draw.bfloat16(), t.device, t.dtype) for draw, t in zip(draws, roots, strict=True)]
        if roots and roots[0].requires_grad:
            torch.autograd.backward(roots, grads)


def _autocast(settings: Settings) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(settings.device.type, settings.autocast) if settings.autocast else contextlib.nullcontext()


def _host(tensor: Tensor) -> Tensor:
    return host_copy(tensor if tensor.layout == torch.strided else tensor.to_dense())


def _record_layers(model: nn.Module) -> dict[str, tuple[str, Tensor]]:
    layers: dict[str, tuple[str, Tensor]] = {}

    def hook(name: str) -> Callable[..., None]:
        def record(module: nn.Module, args: Any, output: Any) -> None:
            with _compat.unobserved():
                found = (t for t in _trees.tensors(output) if t.is_floating_point() and t.layout == torch.strided)
                if name not in layers and (tensor := next(found, None)) is not None and not tensor.is_nested:
                    step = (1 + tensor.numel() // _LAYER_SAMPLE) | 1
                    layers[name] = type(module).__name__, _host(tensor.detach().reshape(-1)[::step])

        return record

    for name, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_hook(hook(name or "(model)"))
    return layers


class _Lenient(TorchFunctionMode):
    """A loss holds its targets on one device and in one dtype, and is run on several."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = _trees.tensors((args, kwargs))
        lead = next((tensor for tensor in tensors if tensor.requires_grad), None)
        if lead is not None and len(tensors) > 1:
            placer = Placer(lead.device, lead.dtype if lead.dtype == torch.float64 else None)
            args, kwargs = _trees.map_tensors((args, kwargs), lambda t: t if t.requires_grad else placer(t))
        return func(*args, **(kwargs or {}))


class Shaker(OpMode):
    """Makes each op of a float64 run err by `size`, to show what rounding in `dtype` can do to this model.

    Values that `dtype` holds exactly, such as masks and indices, are left alone. Two runs with opposite `sign` push
    every value both ways, so that a ReLU or a maximum that rounding could flip does flip in one of them.
    """

    def __init__(self, dtype: torch.dtype, size: float, sign: int) -> None:
        super().__init__()
        self.dtype, self.size = dtype, size * sign
        self.generator = torch.Generator().manual_seed(0)

    def shake(self, tensor: Tensor) -> None:
        if tensor.dtype != torch.float64 or not all(tensor.stride()):
            return
        tensor = tensor.detach()
        rounded = tensor.to(self.dtype).double()
        signs = torch.empty(tensor.shape, dtype=torch.int8).random_(2, generator=self.generator).mul_(2).sub_(1)
        moved = tensor + tensor * signs * self.size
        if self.dtype == torch.float16:  # its range matters as much as its digits
            moved = moved.where((rounded.abs() > 6e-5) & rounded.isfinite(), rounded)
        tensor.copy_(moved.where(rounded != tensor, tensor))

    def handle(self, call: Call) -> Any:
        result = call.run()
        if call.tensors and "empty" not in call.name and call.name not in _EXACT:
            with torch.no_grad():
                for item in judge.results(call, result):
                    if isinstance(item, Tensor):
                        self.shake(item)
        return result


_EXACT = frozenset(
    f"aten::{name}"
    for name in (
        *("_unsafe_view", "unsafe_split", "clone", "_to_copy", "copy_", "cat", "stack", "relu", "relu_", "where"),
        *("index", "index_select", "gather", "embedding", "threshold_backward", "masked_fill", "constant_pad_nd"),
    )
)
