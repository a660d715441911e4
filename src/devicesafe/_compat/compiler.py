"""Private parts of torch.compile. Importing this loads Dynamo."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from devicesafe._compat.patching import patched


def graphs_compiled() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether this very module, not counting its children, has been given to torch.compile."""
    return (
        isinstance(module, torch._dynamo.OptimizedModule)
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def before_module_is_compiled(callback: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Call back before torch.compile takes hold of a module's `__call__`."""
    stock = torch._dynamo.OptimizedModule.__init__

    def init(*args: Any, **kwargs: Any) -> None:
        callback()
        stock(*args, **kwargs)

    return patched(torch._dynamo.OptimizedModule, "__init__", init)


def is_eager() -> bool:
    """Whether ops really run now, with no compiler, tracer or dispatch mode above them."""
    is_traced = torch.fx._symbolic_trace._is_fx_tracing_flag or torch._C._len_torch_dispatch_stack()
    return not (is_traced or is_inside_compiled_function())


def uses_inductor(module: torch.nn.Module) -> bool:
    """Whether the module is compiled with a backend that makes kernels of its own."""
    functions = (module.forward, getattr(module, "_compiled_call_impl", None))
    configs = (getattr(function, "get_compiler_config", None) for function in functions)
    return any(config is not None and config() is not None for config in configs)


def uncompiled(module: Any) -> Any:
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module


@contextlib.contextmanager
def fresh_start() -> Iterator[None]:
    """Compile with empty caches, and leave none behind: past Dynamo's limit of entries, code silently runs eagerly."""
    torch._dynamo.reset()
    try:
        with torch._dynamo.config.patch(cache_size_limit=256):
            yield
    finally:
        torch._dynamo.reset()


def backend_of(module: Any) -> Any:
    """The backend that a compiled module was given."""
    callback = getattr(getattr(module, "dynamo_ctx", None), "callback", None)
    while inner := getattr(
        callback, "_torchdynamo_orig_backend", getattr(callback, "_torchdynamo_orig_callable", None)
    ):
        callback = inner
    return callback


def on_trace(callback: Callable[[Any, Any, Any], None]) -> contextlib.AbstractContextManager[None]:
    """Call back with `(op, args, kwargs)` for each op that the compiler traces. Its tensors have no data."""
    stock = FakeTensorMode.dispatch

    def dispatch(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        callback(func, args, kwargs or {})
        return stock(self, func, types, args, kwargs or {})

    return patched(FakeTensorMode, "dispatch", dispatch)


def on_generated_code(callback: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Call back when kernels run that Inductor, if it is loaded already, has generated."""
    modules = (sys.modules.get(f"torch._inductor.{name}") for name in ("output_code", "codecache"))
    graph = next((module.CompiledFxGraph for module in modules if module and hasattr(module, "CompiledFxGraph")), None)
    if graph is None:
        return contextlib.nullcontext()
    stock = graph.__call__

    def call(*args: Any) -> Any:
        callback()
        return stock(*args)

    return patched(graph, "__call__", call)


def is_inside_compiled_function() -> bool:
    """Also while compiled functions are being forced to run eagerly."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_filename == torch._dynamo.eval_frame.__file__ and frame.f_locals.get("callback"):
            return True
        frame = frame.f_back
    return False


def has_symbolic_shape(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor._has_symbolic_sizes_strides


def rewriting_backend() -> Any:
    """A backend that applies Inductor's graph rewrites and runs the result eagerly, which needs no C++ compiler."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.fx_passes.joint_graph import joint_graph_passes

    def rewrite(graph: Any, inputs: Any) -> Any:
        joint_graph_passes(graph)
        graph.recompile()
        return graph

    return aot_autograd(fw_compiler=rewrite, decompositions=select_decomp_table())
