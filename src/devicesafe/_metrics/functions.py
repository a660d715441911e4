"""Giving a function what a wrapped metric gets. Its calls go the same way, on behalf of a metric with no states."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from devicesafe import _trees
from devicesafe._compat import arithmetic, dynamo
from devicesafe._compat import functions as functions_compat
from devicesafe._compat.torchmetrics import Method, Proxy
from devicesafe._context import RunContext
from devicesafe._dispatch import call_site
from devicesafe._events import Code, Event, recording
from devicesafe._metrics import call, float32_limits, function_limits
from devicesafe._metrics.precision import FLOORS, WIDER, Floor
from devicesafe._metrics.runtime import ATTRIBUTE, MetricOptions, MetricRuntime, MetricTraits
from devicesafe._placement import CPU

Args = Sequence[object]
Kwargs = dict[str, object]
Traced = tuple[Method, Args, Kwargs, Callable[[], AbstractContextManager[object]]]

_NARROW = WIDER[torch.float32]
# These families count or rank, so that nearly all of their results have no gradient, whatever they are given.
_COUNTING = tuple(f"torchmetrics.functional.{name}." for name in ("classification", "retrieval", "nominal"))
_WITHOUT_GRADIENT = (*_COUNTING, "torcheval.")  # whose functions run in inference mode


def new_proxy(function: object, device: torch.device, options: MetricOptions) -> tuple[Proxy, MetricRuntime]:
    """Make the metric on whose behalf `function` is called with inputs on `device`."""
    proxy, runtime = Proxy(device), MetricRuntime(options)
    runtime.set_traits(MetricTraits.of_function(function))
    vars(proxy)[ATTRIBUTE] = runtime
    return proxy, runtime


def survey(values: Sequence[object]) -> tuple[torch.device, bool, bool]:
    """Return the inputs' accelerator or else the CPU, whether one requires a gradient, and whether one is a network."""
    device, requires_grad, has_network = CPU, False, False
    for value in values:
        if type(value) is Tensor:
            tensors: Sequence[Tensor] = (value,)
        elif type(value) in _trees.ATOMS:
            continue
        else:
            tensors, has_network = _trees.tensors(value), has_network or isinstance(value, torch.nn.Module)
        for tensor in tensors:
            requires_grad = requires_grad or tensor.requires_grad
            if device is CPU and not tensor.is_cpu:
                device = tensor.device
    return device, requires_grad, has_network


class FunctionCalls:
    """The calls of one function under one set of options."""

    def __init__(self, function: Method, options: MetricOptions) -> None:
        self.function, self.options = function, options
        self._proxies: dict[torch.device, tuple[Proxy, MetricRuntime]] = {}
        self._may_have_gradient = not str(getattr(function, "__module__", "")).startswith(_WITHOUT_GRADIENT)
        self._said: set[Code] = set()
        self._limit = function_limits.test_for(function)
        self._limit_checks = 0 if self._limit is None else float32_limits.BATCH_CHECKS  # that are left

    @property
    def was_used(self) -> bool:
        return bool(self._proxies)

    def call(self, args: Args, kwargs: Kwargs) -> object:
        device, requires_grad, has_network = survey((*args, *kwargs.values()) if kwargs else args)
        if has_network:
            return self.as_stock(Code.FUNCTION_HAS_NETWORK, "it is given a network, whose dtype is yours", args, kwargs)
        needs_gradient = requires_grad and torch.is_grad_enabled()
        if self._may_have_gradient and (needs_gradient or functions_compat.is_in_custom_forward()):
            return self._as_loss(args, kwargs)
        try:
            proxy, runtime = self._proxies[device]
        except KeyError:
            proxy, runtime = self._proxies[device] = new_proxy(self.function, device, self.options)
        result = call.call_eagerly(runtime, proxy, "call", self.function, args, kwargs)
        if needs_gradient and any(tensor.requires_grad for tensor in _trees.tensors(result)):
            self._may_have_gradient = True
            return self._as_loss(args, kwargs)
        if self._limit_checks:
            self._check_limit(runtime, device, args, kwargs)
        return result

    def _check_limit(self, runtime: MetricRuntime, device: torch.device, args: Args, kwargs: Kwargs) -> None:
        self._limit_checks -= 1
        if self._limit is not None and runtime.floor is not None:
            for problem in function_limits.check(self._limit, args, kwargs, runtime.floor):
                message = f"In its call at {call_site.user_line()}: {problem.message}"
                runtime.say_problem(device, problem._replace(message=message))

    def _as_loss(self, args: Args, kwargs: Kwargs) -> object:
        why = "an input needs a gradient, so it is taken for a loss. If it is only logged, detach its inputs"
        return self.as_stock(Code.FUNCTION_IS_LOSS, why, args, kwargs)

    def as_stock(self, code: Code, why: str, args: Args, kwargs: Kwargs) -> object:
        """Make the call as it is. Emit an event, once, if protection could have made a difference."""
        if code not in self._said:
            tensors = _trees.tensors((args, kwargs))
            if arithmetic.is_autocast_enabled() or any(each.dtype in _NARROW or not each.is_cpu for each in tensors):
                self._said.add(code)
                message = f"Its call at {call_site.user_line()} is left as it is: {why}."
                self.options.context.emit(code, self.options.path, survey(tensors)[0], message)
        return self.function(*args, **kwargs)


class ProtectedFunction:
    """What `wrap` returns for a function. It pickles as that function."""

    __wrapped__: Method

    def __init__(self, function: Method, context: RunContext) -> None:
        functools.update_wrapper(self, function, updated=())
        self._call = FunctionCalls(function, MetricOptions(context, name_of(function))).call
        self._floor = FLOORS[context.config.metric_dtype]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not dynamo.is_compiling():
            return dynamo.call_untraced(self._call, args, kwargs) if dynamo.may_trace() else self._call(args, kwargs)
        function, traced_args, kwargs, precision = prepare_traced(
            self.__wrapped__, self._call, self._floor, args, kwargs
        )
        with precision():
            return function(*traced_args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial, (self.__wrapped__,)

    def __deepcopy__(self, memo: object) -> ProtectedFunction:
        return self

    def __repr__(self) -> str:
        return f"devicesafe.wrap({self.__wrapped__!r})"


def name_of(function: object) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__name__", type(function).__name__).lstrip("_")


def prepare_traced(stock: Method, eager: Method, floor: Floor, args: Args, kwargs: Kwargs) -> Traced:
    """Return what compiled code is to call, with which arguments, and in which context.

    The graph is broken, for `eager(args, kwargs)`, only under a 16-bit default dtype, which no graph can hold off.
    """
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    with_gradient = [tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
    if floor is None or not tensors or with_gradient:
        return stock, args, kwargs, contextlib.nullcontext
    if not _stays_traced():
        return dynamo.call_untraced, (eager, args, kwargs), {}, contextlib.nullcontext

    def widen(value: object) -> object:
        if isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64:
            return value.to(floor)
        return value

    precision = _NO_AUTOCAST.get(tensors[0].device.type, contextlib.nullcontext)
    return stock, [widen(value) for value in args], {name: widen(value) for name, value in kwargs.items()}, precision


_NO_AUTOCAST = {
    "cpu": lambda: torch.autocast("cpu", enabled=False),
    "cuda": lambda: torch.autocast("cuda", enabled=False),
}


@dynamo.constant_when_traced
def _stays_traced() -> bool:
    if torch.get_default_dtype() in _NARROW and not dynamo.is_tracing_one_graph():
        return False
    message = (
        "A functional metric is called in compiled code. It gets float32 inputs, but its ops are not checked, and "
        "cannot fall back. Call it outside the compiled function for that."
    )
    recording.record(Event.of(Code.COMPILED_METRIC, "compiled functions", "any", message))
    return True
