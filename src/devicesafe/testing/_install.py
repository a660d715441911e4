"""Registering the simulated device with torch and Lightning."""

from __future__ import annotations

import atexit
import importlib
import importlib.util
import sys
import time
from typing import Any

import torch

from devicesafe._core.compat import devices, dispatcher
from devicesafe._core.errors import DeviceSafeError
from devicesafe.testing import _build, _kernels, _missing_ops
from devicesafe.testing._build import native

_C: Any = torch._C
_LIGHTNINGS = ("lightning.fabric", "lightning_fabric")
_libraries: list[torch.library.Library] = []  # their kernels last as long as they do


def simulate_mps(*, with_every_op: bool = True) -> None:
    """Add the simulated device to this process. The first call for a version of torch compiles it.

    It cannot be undone, so tests that use it should run in a process of their own. Backward passes run on a thread
    of the device's, as on a Mac, unless the process has already run one.

    With `with_every_op=False` it also refuses, for good, the ops for which this release of torch has no mps kernel.
    """
    add_device()
    if not with_every_op:
        _missing_ops.take_away()
    for package in _LIGHTNINGS:
        if importlib.util.find_spec(package.partition(".")[0]):
            importlib.import_module(f"{package}.accelerators.mps")
    patch_imported_lightning()


def build() -> None:
    """Compile the device if this release of torch has not had that done, and load its library."""
    if torch.backends.mps.is_built() or sys.platform != "linux":
        raise DeviceSafeError("The simulated mps device needs Linux, and a torch that has no mps backend already.")
    _build.load()


def add_device() -> None:
    if _libraries:
        return
    build()
    names = {name for name in _C._dispatch_get_all_op_names() if name.startswith("aten::") and _has(name, "CPU")}
    names |= set(_kernels.RUN_WHOLE)
    has_gpu = torch.cuda.is_available()
    if torch.backends.cuda.is_built() and not has_gpu:
        native.hide_cuda()
    native.install(sorted(name for name in names if not _has(name, "MPS")), not has_gpu)
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for name, kernel in _kernels.KERNELS.items():
        if dispatcher.overloads(name):
            library.impl(name.removeprefix("aten::"), kernel, "MPS")
    for name, kernel in _kernels.CHOOSERS.items():
        for key in ("AutogradMPS", "MPS"):
            library.impl(name.removeprefix("aten::"), kernel, key)
    _patch_torch()
    _start_backward_thread()
    # On real hardware a probe has a process of its own, so its transfers are not the run's.
    devices.add("mps", prepare_side_thread=lambda: native.mute(True))


def _has(name: str, key: str) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(name, key)


def _start_backward_thread() -> None:
    """The autograd engine makes its device threads at the first backward pass, which may be past."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device="mps", dtype=torch.float32, requires_grad=True).exp().backward()
    except RuntimeError:
        torch.autograd.set_multithreading_enabled(False)
    # That thread frees a pass's objects after `backward` returns, and aborts the process if Python is gone by then.
    atexit.register(time.sleep, 0.05)


def _storage_to_mps(storage: Any) -> Any:
    """Stands in for UntypedStorage.mps(), whose C++ constructor has no mps branch on Linux."""
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to("mps").untyped_storage()


class _GeneratorType(type):
    """Metaclass of a stand-in for torch.Generator, whose constructor refuses mps on Linux in torch 2.2."""

    def __call__(cls, device: Any = "cpu") -> Any:
        return native.new_generator() if torch.device(device).type == "mps" else _C.Generator(device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _C.Generator)


def _patch_torch() -> None:
    module: Any = torch
    if torch.__version__ < "2.7":
        module.Generator = _GeneratorType("Generator", (_C.Generator,), {})
    generator = torch.Generator("mps")
    native.set_default_generator(generator)
    generator.manual_seed(torch.initial_seed())
    _C._has_mps = True
    _C._mps_is_available = lambda: True
    _C._mps_is_on_macos_or_newer = _C._mps_is_on_macos_13_or_newer = lambda *version: True
    _C._mps_is_in_bad_fork = lambda: False
    _C._mps_get_default_generator = lambda: generator
    _C._mps_deviceSynchronize = _C._mps_emptyCache = lambda: None
    _C._mps_currentAllocatedMemory = _C._mps_driverAllocatedMemory = lambda: 0
    _forget_cached_answers()
    module.UntypedStorage.mps = _storage_to_mps


def _forget_cached_answers() -> None:
    questions = list(vars(torch.backends.mps).values())
    questions.append(getattr(sys.modules.get("transformers.utils.import_utils"), "is_torch_mps_available", None))
    for question in questions:
        if hasattr(question, "cache_info"):
            question.cache_clear()


def patch_imported_lightning() -> None:
    """Lightning also wants platform.processor() == "arm"; answer at its question, and lie to nobody else."""
    for package in _LIGHTNINGS:
        if accelerator := getattr(sys.modules.get(f"{package}.accelerators.mps"), "MPSAccelerator", None):
            accelerator.is_available = staticmethod(lambda: True)
