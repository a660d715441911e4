"""The private APIs that each feature needs, so that one that has moved is noticed before it is used."""

from __future__ import annotations

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Iterator

import torch
from packaging.version import Version

from devicesafe._core.compat import dynamo_import

NEWEST_TESTED_TORCH = "2.14"


@dataclasses.dataclass(frozen=True)
class Feature:
    """Something that leans on private APIs. `needs` lists those, each as `module:name`.

    With `needs_tested_torch`, it also leans on what can change with no name moving, such as the order of calls.
    `set_in_init` is a class, and the attributes that its instances must get in `__init__`.
    """

    label: str
    without_it: str
    needs: Callable[[], Iterable[str]]
    needs_tested_torch: bool = False
    set_in_init: tuple[str, str] | None = None


def _torch_release() -> tuple[int, ...]:
    """Return the major and minor number. A nightly has those of the release that it leads up to."""
    return Version(str(torch.__version__)).release[:2]


def is_untested(feature: Feature) -> bool:
    """Return whether the feature must stay off, because torch is newer than any release that it was tested with."""
    return feature.needs_tested_torch and _torch_release() > Version(NEWEST_TESTED_TORCH).release


def eval_frame_switches() -> list[str]:
    """Name the globals through which a compiled function switches Dynamo. It ends with a call of the last."""
    if _torch_release() < (2, 5):
        return ["set_eval_frame"]
    if _torch_release() < (2, 7):
        return ["_maybe_set_eval_frame"]
    return ["set_eval_frame", "_maybe_set_eval_frame"]


def names(owner: str, attributes: str) -> list[str]:
    return [f"{owner}:{name}" for name in attributes.split()]


def _torch_ops() -> Iterator[str]:
    yield from names(
        "torch._C",
        "_push_on_torch_dispatch_stack _pop_torch_dispatch_stack _len_torch_dispatch_stack _get_dispatch_stack_at "
        "_get_dispatch_mode _TorchDispatchModeKey.FAKE _TorchDispatchModeKey.PROXY _TorchDispatchModeKey.FUNCTIONAL "
        "_push_on_torch_function_stack _pop_torch_function_stack _len_torch_function_stack _get_function_stack_at "
        "_DisableTorchDispatch DisableTorchFunction _ForceDispatchKeyGuard _SetExcludeDispatchKeyGuard "
        "_dispatch_tls_local_include_set _dispatch_tls_local_exclude_set _dispatch_tls_is_dispatch_key_excluded "
        "_dispatch_dump _dispatch_key_for_device _parse_dispatch_key "
        "_dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key _dispatch_get_all_op_names _has_storage "
        "_get_privateuse1_backend_name _current_autograd_node _DisableAutocast "
        "_autograd._get_sequence_nr _dynamo.eval_frame.set_eval_frame _set_deterministic_algorithms",
    )
    yield from names("torch", "_is_functional_tensor _from_functional_tensor overrides.enable_reentrant_dispatch")
    yield from names("torch", "ops.aten.mm.default._op_dk ops.aten.mm.default._schema cuda._lazy_call")
    yield from names("torch", "nn.Module._call_impl autograd.graph.Node _ops.HigherOrderOperator.name")
    if not dynamo_import.is_pending():  # else the launcher asks again once it is imported
        yield from names("torch._dynamo", "eval_frame.skip_code OptimizedModule utils.counters")
        yield from names("torch._dynamo.eval_frame", " ".join(eval_frame_switches()))
    if not hasattr(torch.fx._symbolic_trace, "_get_is_fx_tracing"):  # from torch 2.14
        yield "torch.fx._symbolic_trace:_is_fx_tracing_flag"


def _torchmetrics() -> Iterator[str]:
    methods = "_wrap_update _wrap_compute _apply _load_from_state_dict _reduce_states _sync_dist"
    yield from names("torchmetrics", " ".join(f"Metric.{name}" for name in methods.split()))
    yield from names("torchmetrics", "MetricCollection._equal_metric_states")
    yield from names("torch._C", "_is_any_autocast_enabled _DisableAutocast _get_cudnn_allow_tf32")
    yield "torch:Tensor._version"
    yield from names("torch._C", "_are_functorch_transforms_active _DisableFuncTorch _is_fwd_grad_enabled")
    yield from names("torch._C", "_current_autograd_node _functorch.get_unwrapped _functorch.is_batchedtensor")
    yield from ("torch._C:_functorch.is_gradtrackingtensor", "torch.autograd.forward_ad:_current_level")
    if hasattr(torch.backends, "fp32_precision"):
        yield from names("torch._C", "_get_fp32_precision_getter _set_fp32_precision_setter")


OPS = Feature("ops", "Ops are NOT checked, and those of the model are not repaired:", _torch_ops, True)
METRICS = Feature(
    "metrics",
    "Metrics are NOT protected:",
    _torchmetrics,
    set_in_init=(
        "torchmetrics:Metric",
        "_defaults _reductions _device _update_count _computed _forward_cache _cache _persistent _update_signature",
    ),
)
METRIC_RULES = Feature(
    "torchmetrics' own faults",
    "The rules about torchmetrics' own functions CANNOT fire:",
    lambda: ["torchmetrics.utilities.compute:_safe_divide", "torchmetrics.utilities.data:_bincount"],
)


def moved(feature: Feature) -> list[str]:
    """List the private APIs that the feature needs and that are not there. It imports the libraries that have them."""
    missing = [name for name in feature.needs() if not _exists(name)]
    if feature.set_in_init is not None:
        owner, attributes = feature.set_in_init
        missing += not_set_in_init(pkgutil.resolve_name(owner), attributes.split())
    return [name.replace(":", ".") for name in missing]


def not_set_in_init(cls: type, attributes: list[str]) -> list[str]:
    mentioned = inspect.unwrap(vars(cls)["__init__"]).__code__.co_names
    return [f"{cls.__name__}.{name}" for name in attributes if name not in mentioned]


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
