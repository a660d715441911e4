"""The kinds of device: which are there, how each starts, and what may be asked of its tensors."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

# Their tensors are memory with an address. Asking a tensor of another back end for its storage may be a segfault.
WITH_STORAGE = frozenset({"cpu", "cuda", "mps", "xpu"})
# Their ops only add to a graph, which is compiled and run when a value is needed.
LAZY = frozenset({"xla", "lazy"})

_START_CODE = {
    "xla": "import torch_xla",
    "lazy": "import torch._lazy.ts_backend; torch._lazy.ts_backend.init()",
}
_listeners: list[Callable[[str], None]] = []
imported_back_ends: list[str] = []  # the modules that `doctor --import` has named, which children import too
_added_here: dict[str, Callable[[], object]] = {}


def private_use_name() -> str:
    """Return the name under which a back end has registered through PrivateUse1, or "privateuseone"."""
    return _C._get_privateuse1_backend_name()


def available_types() -> list[str]:
    """List the CPU, and then the other kinds of device that this process can use, the preferred one last."""
    found = ["cpu"]
    if _C._dispatch_has_kernel_for_dispatch_key("aten::add.Tensor", "Lazy"):
        found.append("lazy")
    if "torch_xla" in sys.modules:
        found.append("xla")
    for name in (private_use_name(), "hpu", "mtia", "xpu", "mps", "cuda"):
        module = torch.backends.mps if name == "mps" else getattr(torch, name, None)
        if module is not None and getattr(module, "is_available", lambda: True)():
            found.append(name)
    return list(dict.fromkeys(found))


def can_be_used(device_type: str) -> bool:
    """Return whether this process has the device, or could `start` it."""
    if device_type == "xla":
        return importlib.util.find_spec("torch_xla") is not None
    return device_type == "lazy" or device_type in available_types()


def start(device_type: str) -> None:
    """Start "xla" or "lazy" in this process, if it is installed and has not been started."""
    if device_type in available_types() or not can_be_used(device_type):
        return
    if device_type == "lazy":
        importlib.import_module("torch._lazy.ts_backend").init()
    else:
        importlib.import_module("torch_xla")


def start_code(device_type: str) -> str:
    """Return the statement that a fresh process needs before it can use the device. It may be empty."""
    if device_type != private_use_name():
        return _START_CODE.get(device_type, "")
    module = getattr(torch, device_type, None)
    origin = getattr(module, "__module__", None) or getattr(module, "__name__", "")
    package = origin.partition(".")[0]
    return f"import {package}" if package.isidentifier() and package not in ("torch", "__main__") else ""


def on_first_use(callback: Callable[[str], None]) -> None:
    """Call back with the device's type when this process first uses one, without making it do so."""
    _listeners.append(callback)
    torch.cuda._lazy_call(lambda: callback("cuda"))
    if torch.__version__ >= "2.3":
        torch.xpu._lazy_call(lambda: callback("xpu"))


def add(device_type: str, prepare_side_thread: Callable[[], object]) -> None:
    """Note a device that exists in this process alone, and tell those who called `on_first_use`."""
    _added_here[device_type] = prepare_side_thread
    for callback in _listeners:
        callback(device_type)


def prepare_side_thread(device_type: str) -> None:
    """Do what the device asks for in a thread whose work is no part of the user's run."""
    if device_type in _added_here:
        _added_here[device_type]()


def is_reachable_from_a_child(device_type: str) -> bool:
    """Return whether a fresh process can use the device. A PrivateUse1 back end needs its module to be named."""
    return device_type not in _added_here and (device_type != private_use_name() or bool(imported_back_ends))


def is_mps_fallback_enabled() -> bool:
    """Return whether torch itself is asked to run on the CPU each op that has no mps kernel."""
    return os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") not in ("", "0")


def address(tensor: Tensor) -> int:
    """Return a number that aliases of the tensor share, where the device can tell; elsewhere, its identity."""
    has_memory = tensor.device.type in WITH_STORAGE and not tensor._is_zerotensor()  # as the gradient of `sgn` is
    return tensor.untyped_storage().data_ptr() if has_memory else id(tensor)


def copy_of_lazy(tensor: Tensor) -> Tensor:
    """Copy a lazy tensor to the host, and leave its pending graph as it is.

    Reading the tensor itself would cut the graph there. The compiler would then fuse other ops, and round differently.
    """
    is_below_wrappers = _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Functionalize)
    if is_below_wrappers and torch._is_functional_tensor(tensor):  # the result of a factory
        tensor = torch._from_functional_tensor(tensor)
    with torch.no_grad():
        return tensor.clone().cpu()
