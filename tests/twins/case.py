"""One piece of work that is run twice, as in stock and under the callback, and how the two are compared."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable

import lightning.pytorch as pl
import torch
from torch.utils._pytree import tree_flatten

from tests.devices import trainer_on

GRAD_MODES = {"training": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}
DTYPES = {
    "fp32": torch.float32,
    "autocast": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "complex": torch.complex64,
}


@dataclasses.dataclass(frozen=True)
class Setting:
    device: torch.device
    grad_mode: str
    precision: str
    backend: str | None = None  # for torch.compile

    @property
    def dtype(self):
        return DTYPES[self.precision]

    @property
    def is_training(self):
        return self.grad_mode == "training"

    def autocast(self):
        return (
            torch.autocast(self.device.type, torch.bfloat16)
            if self.precision == "autocast"
            else contextlib.nullcontext()
        )

    def compiled(self, function):
        return function if self.backend is None else torch.compile(function, backend=self.backend)

    def __str__(self):
        return f"{self.grad_mode}, {self.precision}, {self.backend or 'eager'}"


@dataclasses.dataclass(frozen=True)
class Case:
    """`run(setting, callbacks)` returns a list with what each sample gave: tensors, or the error that it raised."""

    source: str
    name: str
    setting: Setting
    run: Callable

    def __str__(self):
        return f"{self.source} {self.name} ({self.setting})"

    def outcome(self, callbacks):
        if self.setting.backend is not None:
            torch._dynamo.reset()
        seed(self.setting.device)
        results = self.run(self.setting, callbacks)
        draws = [torch.rand(2), torch.rand(2, device=self.setting.device)]
        return [
            each if isinstance(each, Exception) else list(map(Frozen, tree_flatten(each)[0]))
            for each in (*results, draws)
        ]


def seed(device):
    torch.manual_seed(0)
    if device.type == "xla":
        sys.modules["torch_xla"].manual_seed(0)


class Frozen:
    """A result's dtype, shape, strides and bits."""

    def __init__(self, value):
        self.layout, self.values = repr(value), None
        if isinstance(value, torch.Tensor):
            parts = (
                value.unbind() if value.is_nested else [value if value.layout == torch.strided else value.to_dense()]
            )
            self.layout = (
                [(part.dtype, part.device.type, tuple(part.shape), part.numel() and part.stride()) for part in parts],
                value.requires_grad,
            )
            flat = [part.detach().cpu().resolve_conj().resolve_neg().reshape(-1) for part in parts]
            self.values = torch.cat(flat)

    def __eq__(self, other):
        if self.layout != other.layout or self.values is None:
            return self.layout == other.layout
        return torch.equal(self.values.view(torch.uint8), other.values.view(torch.uint8))

    def is_close(self, other):
        if (
            self.layout != other.layout
            or self.values is None
            or not (self.values.is_floating_point() or self.values.is_complex())
        ):
            return self == other
        eps = torch.finfo(self.values.dtype).eps
        ours, theirs = (each.values.to(torch.complex128).nan_to_num(0, 0, 0) for each in (self, other))
        return bool((ours - theirs).norm() <= 16 * eps * theirs.norm())


class OneStep(pl.LightningModule):
    def __init__(self, work):
        super().__init__()
        self.work, self.automatic_optimization = work, False

    def training_step(self, batch, index):
        self.results = self.work()

    test_step = training_step

    def configure_optimizers(self):
        return None


def in_a_step(setting, callbacks, works):
    """Call each of `works` in the first step of a Lightning run, or with no callback, right here."""

    def work():
        results = []
        for each in works:
            try:
                results.append(each())
            except Exception as error:
                results.append(error.with_traceback(None))
        return results

    if not callbacks:
        with GRAD_MODES[setting.grad_mode]():
            return work()
    module = OneStep(work)
    trainer = trainer_on(setting.device, *callbacks, inference_mode=setting.grad_mode == "inference")
    if setting.is_training:
        trainer.fit(module, [0])
    else:
        trainer.test(module, [0], verbose=False)
    return module.results


def backward(setting, output, leaves):
    """Return the leaves' gradients for a fixed, uneven gradient of the output."""
    outputs = [each for each in tree_flatten(output)[0] if isinstance(each, torch.Tensor) and each.requires_grad]
    if not (setting.is_training and outputs and leaves):
        return []
    grads = [torch.linspace(0.5, 2, each.numel()).view(each.shape).to(each.dtype).to(each.device) for each in outputs]
    return torch.autograd.grad(outputs, leaves, grads, allow_unused=True)
