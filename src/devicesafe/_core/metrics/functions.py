"""Giving a function what a wrapped metric gets. Its calls go the same way, through an adapter with no states."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from devicesafe._core import trees
from devicesafe._core.compat import arithmetic, dynamo, transforms
from devicesafe._core.compat.torchmetrics import Method
from devicesafe._core.context import RunContext
from devicesafe._core.dispatch import call_site
from devicesafe._core.events import Code
from devicesafe._core.metrics import call, stock_results, traced, training, widening
from devicesafe._core.metrics.adapter import Args, Kwargs, MetricAdapter, MetricCall, MetricOptions
from devicesafe._core.metrics.full_precision import float32_by_default
from devicesafe._core.metrics.stock_results import StockResults
from devicesafe._core.metrics.traits import MetricTraits
from devicesafe._core.metrics.widening import MIN_DTYPES, WIDER, MinDtype
from devicesafe._core.placement import CPU

Traced = tuple[Method, Args, Kwargs]

_NARROW = WIDER[torch.float32]
# These families count or rank, so that nearly all of their results have no gradient, whatever they are given.
_COUNTING = tuple(f"torchmetrics.functional.{name}." for name in ("classification", "retrieval", "nominal"))
_WITHOUT_GRADIENT = (*_COUNTING, "torcheval.")  # whose functions run in inference mode


def survey(values: Sequence[object]) -> tuple[torch.device, bool, bool]:
    """Return the inputs' accelerator or else the CPU, whether one requires a gradient, and whether one is a network."""
    device, requires_grad, has_network = CPU, False, False
    for value in values:
        if type(value) is Tensor:
            tensors: Sequence[Tensor] = (value,)
        elif type(value) in trees.ATOMS:
            continue
        else:
            tensors, has_network = trees.tensors(value), has_network or isinstance(value, torch.nn.Module)
        for tensor in tensors:
            requires_grad = requires_grad or tensor.requires_grad
            if device is CPU and not tensor.is_cpu:
                device = tensor.device
    return device, requires_grad, has_network


class FunctionCalls:
    """The calls of one function under one set of options."""

    def __init__(self, function: Method, options: MetricOptions) -> None:
        self.function, self.options = function, options
        self._adapters: dict[torch.device, MetricAdapter] = {}
        self._may_have_gradient = not str(getattr(function, "__module__", "")).startswith(_WITHOUT_GRADIENT)
        self._emitted: set[Code] = set()
        self._stock_results = StockResults(
            lambda code, device, text: options.context.emit(code, options.path, device, text)
        )

    @property
    def was_used(self) -> bool:
        return any(adapter.calls.was_used for adapter in self._adapters.values())

    def call(self, args: Args, kwargs: Kwargs) -> object:
        device, requires_grad, has_network = survey((*args, *kwargs.values()) if kwargs else args)
        if has_network:
            return self.as_stock(Code.FUNCTION_HAS_NETWORK, "it is given a network, whose dtype is yours", args, kwargs)
        adapter = self._adapter_on(device)
        result = self._result(adapter, requires_grad and torch.is_grad_enabled(), args, kwargs)
        return adapter.hand_over("call", args, kwargs, result)

    def _result(self, adapter: MetricAdapter, needs_gradient: bool, args: Args, kwargs: Kwargs) -> object:
        if self._may_have_gradient and (needs_gradient or transforms.is_in_custom_forward()):
            return self._as_loss(args, kwargs)
        result = call.run(MetricCall(adapter, "call", self.function, args, kwargs))
        if needs_gradient and any(tensor.requires_grad for tensor in trees.tensors(result)):
            self._may_have_gradient = True
            return self._as_loss(args, kwargs)
        if not self.options.is_explicit and training.may_be_in_step():
            return self._in_stock_dtypes(adapter, result, args, kwargs)
        return result

    def _adapter_on(self, device: torch.device) -> MetricAdapter:
        if device not in self._adapters:
            traits = MetricTraits.of_function(self.function)
            self._adapters[device] = MetricAdapter(self.function, self.options, traits, device)
        return self._adapters[device]

    def _in_stock_dtypes(self, adapter: MetricAdapter, exact: object, args: Args, kwargs: Kwargs) -> object:
        tensors = trees.tensors((args, kwargs))
        if not may_differ(adapter.min_dtype, tensors, adapter.widens):
            return exact
        given = (*args, *kwargs.values())
        settings = (
            stock_results.settings_of(tensors),
            *(value for value in given if type(value) in (str, bool, type(None))),
        )
        if not self._stock_results.knows(settings):
            rewind = stock_results.rewinder(tensors)
            with stock_results.unseen(tensors):
                self._stock_results.learn(settings, stock_results.run_as_stock(lambda: self.function(*args, **kwargs)))
            rewind()
        return self._stock_results.in_stock_dtypes(settings, exact)

    def _as_loss(self, args: Args, kwargs: Kwargs) -> object:
        why = "an input needs a gradient, so it is taken for a loss. If it is only logged, detach its inputs"
        result = self.as_stock(Code.FUNCTION_IS_LOSS, why, args, kwargs)
        self.compare_with_exact(result, why, args, kwargs)
        return result

    def check_as_stock(self, result: object, where: str, args: Args, kwargs: Kwargs) -> None:
        """Warn if it matters that a call was left as in stock, because it was made `where` it was."""
        self.compare_with_exact(
            result, f"it is {where}, and so is left as in stock. Call it outside that", args, kwargs
        )
        if not transforms.is_traced():
            args, kwargs = trees.map_tensors((args, kwargs), transforms.unwrapped)
            adapter = self._adapter_on(survey((*args, *kwargs.values()))[0])
            stock_call = MetricCall(adapter, "call", self.function, args, kwargs)
            with transforms.outside_transforms():
                adapter.notify(lambda observer: observer.after_stock_call(stock_call, where))

    def compare_with_exact(self, result: object, why: str, args: Args, kwargs: Kwargs) -> None:
        """Warn if the result of a call that was left as in stock is far from the exact one."""
        tensors = trees.tensors((args, kwargs))
        is_wanted = MIN_DTYPES[self.options.context.config.metric_dtype] is not None and not self.options.is_explicit
        if (
            not is_wanted
            or not may_differ(torch.float32, tensors, lambda dtype: dtype in _NARROW)
            or transforms.is_traced()
        ):
            return
        if survey((*args, *kwargs.values()))[2]:  # a network may draw random numbers, or learn from a second run
            return

        def exact() -> object:
            rewind = stock_results.rewinder(tensors)
            with stock_results.unseen(tensors), torch.no_grad(), arithmetic.no_autocast(), float32_by_default():
                wide = trees.map_tensors((args, kwargs), lambda each: each.to(_NARROW.get(each.dtype, each.dtype)))
                result = stock_results.run_as_stock(lambda: self.function(*wide[0], **wide[1]))
            rewind()
            return result

        self._stock_results.compare(result, exact, why)

    def as_stock(self, code: Code, why: str, args: Args, kwargs: Kwargs) -> object:
        """Make the call as it is. Emit an event, once, if protection could have made a difference."""
        if code not in self._emitted:
            tensors = trees.tensors((args, kwargs))
            if arithmetic.is_autocast_enabled() or any(each.dtype in _NARROW or not each.is_cpu for each in tensors):
                self._emitted.add(code)
                message = f"Its call at {call_site.user_line()} is left as it is: {why}."
                self.options.context.emit(code, self.options.path, survey(tensors)[0], message)
        return self.function(*args, **kwargs)


def may_differ(min_dtype: MinDtype, tensors: Sequence[Tensor], widens: Callable[[torch.dtype], bool]) -> bool:
    """Return whether the exact call may compute in other dtypes than stock's does."""
    if min_dtype is None:
        return False
    if min_dtype is torch.float64 or torch.get_default_dtype() in _NARROW or arithmetic.is_autocast_enabled():
        return True
    return any(widens(tensor.dtype) for tensor in tensors)


class ProtectedFunction:
    """What `wrap` returns for a function. It pickles as that function."""

    __wrapped__: Method

    def __init__(self, function: Method, context: RunContext) -> None:
        functools.update_wrapper(self, function, updated=())
        self._call = FunctionCalls(function, MetricOptions(context, name_of(function), is_explicit=True)).call
        self._min_dtype, self._integer_dtype = (
            MIN_DTYPES[context.config.metric_dtype],
            widening.integer_dtype_for(function),
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not dynamo.is_compiling():
            return dynamo.call_untraced(self._call, args, kwargs) if dynamo.may_trace() else self._call(args, kwargs)
        function, traced_args, kwargs = prepare_traced(
            self.__wrapped__, self._call, self._min_dtype, self._integer_dtype, False, args, kwargs
        )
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


def prepare_traced(
    stock: Method,
    eager: Method,
    min_dtype: MinDtype,
    integer_dtype: torch.dtype | None,
    follows_stock: bool,
    args: Args,
    kwargs: Kwargs,
) -> Traced:
    """Return what compiled code is to call, and with which arguments. `eager(args, kwargs)` is for after a break."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    with_gradient = [tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
    if min_dtype is None or not tensors or with_gradient:
        return stock, args, kwargs
    if not traced.is_kept_in_graph(False, False):
        return dynamo.call_untraced, (eager, args, kwargs), {}
    return _call_in_graph, (stock, min_dtype, integer_dtype, follows_stock, tensors[0].device, args, kwargs), {}


def _call_in_graph(
    stock: Method,
    min_dtype: torch.dtype,
    integer_dtype: torch.dtype | None,
    follows_stock: bool,
    device: torch.device,
    args: Args,
    kwargs: Kwargs,
) -> object:
    exact = traced.call_exactly(stock, min_dtype, integer_dtype, device, args, kwargs)
    if (
        follows_stock
        and traced.is_in_training_step()
        and (integer_dtype is not None or traced.may_differ(min_dtype, args, kwargs))
    ):
        return traced.like_stock(stock(*args, **kwargs), exact)
    return exact
