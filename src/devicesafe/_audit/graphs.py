"""Checking compiled graphs while they train: each at its first call, and then at a few later ones.

A check runs on copies, beside the user's call, which stays compiled.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from devicesafe._audit.auditor import Auditor, FailedCheck
from devicesafe._audit.ledger import Ledger
from devicesafe._compat import autograd, devices, graphs, modes, modules
from devicesafe._compat.graphs import Args, CapturedGraph, Function
from devicesafe._context import RunContext
from devicesafe._dispatch.call import Call
from devicesafe._dispatch.call_site import CallSite
from devicesafe._dispatch.mode import OpMode, suspended
from devicesafe._dispatch.retry_on_cpu import is_out_of_memory
from devicesafe._errors import DeviceSafeError
from devicesafe._events import Code
from devicesafe._ops import spec_of
from devicesafe._text import brief
from devicesafe._verify.checker import Checker
from devicesafe._verify.graph_runs import GraphCall
from devicesafe._verify.graph_verdict import GraphCheck
from devicesafe._verify.verdict import Verdict, unchecked

FIRST_SAMPLE, MOST_CALLS_BETWEEN = 4, 2048  # call numbers, which are the same on every rank
MAX_SIZE_CLASSES = 16  # of a graph with dynamic shapes
_PLAIN_INPUTS = (Tensor, torch.nn.Parameter, int, float, bool)


@dataclasses.dataclass(frozen=True)
class WrongGraph:
    graph: CapturedGraph
    device: torch.device
    verdict: Verdict
    is_in_backward: bool
    has_spoilt_the_step: bool = False  # the user's backward pass has run it, and its gradients cannot be replaced

    def explain(self) -> str:
        where = f" ({self.graph.location})" if self.graph.location else ""
        code = f"The code that torch.compile made of {self.graph.name}{where}"
        return f"{code} is wrong on {self.device.type}: {self.verdict}."


@dataclasses.dataclass
class GraphRecord:
    """What one run knows of one graph."""

    name: str
    calls: int = 0
    is_checked: bool = False
    why_unchecked: str | None = None  # or why only in part
    owes_backward: bool = False
    next_sample: int = FIRST_SAMPLE
    seconds: float = 0.0  # of its last check
    size_classes: set[tuple[int, ...]] = dataclasses.field(default_factory=set)
    has_sizes: bool = True  # among its inputs, as one with dynamic shapes does


class _AuditedOps(OpMode):
    def __init__(self, auditor: Auditor, graph: CapturedGraph, context: RunContext) -> None:
        super().__init__()
        self._auditor, self._graph, self._rules = auditor, graph, context.rules

    def handle(self, call: Call) -> object:
        if spec_of(call.op).computes_nothing or self._rules.ignores(call.name) or not self._auditor.covers(call):
            return call.run()
        name, line = self._graph.name, self._graph.location or None
        site = CallSite(
            "forward" if torch.is_grad_enabled() or autograd.current_node() is None else "backward", line=line
        )
        return self._auditor.run(call, site, lambda: name)


class GraphAudit:
    """Its `run` is a listener for graphs' calls.

    `on_wrong_graph` returns whether the graph is to run eagerly. The ops of the eager run are audited where
    `audits_ops` says so, and `on_wrong_op` hears of one whose fault the compiled code shares.
    """

    def __init__(
        self,
        context: RunContext,
        ledger: Ledger,
        on_wrong_graph: Callable[[WrongGraph], bool],
        on_wrong_op: Callable[[FailedCheck], object],
        audits_ops: Callable[[torch.device], bool],
    ) -> None:
        self._context, self._ledger = context, ledger
        self._on_wrong_graph, self._on_wrong_op, self._audits_ops = on_wrong_graph, on_wrong_op, audits_ops
        self._records: weakref.WeakKeyDictionary[CapturedGraph, GraphRecord] = weakref.WeakKeyDictionary()
        self.records: list[GraphRecord] = []

    def run(self, graph: CapturedGraph, args: Args, run_call: Function) -> Sequence[object]:
        if graph not in self._records:
            self._records[graph] = GraphRecord(graph.name)
            self.records.append(self._records[graph])
        record = self._records[graph]
        if graph.is_being_recomputed() or not self._is_due(graph, record, args):
            return run_call(*args)
        if (why := graph.why_not_runnable or _why_not_now(graph, args)) is not None:
            record.why_unchecked, record.next_sample = why, record.next_sample * 4
            return run_call(*args)
        call = GraphCall(args, graph.devices(args))
        call.may_draw = self._may_draw(graph, call)
        check, runs_eagerly = self._check(
            graph, record, call, graph.has_run_backward or not self._compiles_backward(graph, call)
        )
        if runs_eagerly:
            return graph.eager(*args)
        if not call.needs_gradient or graph.has_run_backward or check is None or graph.fault is not None:
            return run_call(*args)
        # The first backward pass compiles its graph with or without room for `retain_graph`, so it must be the user's.
        call.tensors |= {position: _copy_of(call.tensors[position]) for position in check.written}
        versions = [modules.version_of(tensor) for tensor in call.tensors.values()]
        outputs = run_call(*args)
        self._after_first_backward(graph, record, _FirstCall(call, args, outputs, versions))
        return outputs

    def gaps(self) -> list[tuple[str, str]]:
        """List the graphs that were not checked in full, each with the reason."""
        found = {record.name: record.why_unchecked for record in self.records if record.why_unchecked is not None}
        late = "the run ended before its backward pass could be checked"
        return list(({record.name: late for record in self.records if record.owes_backward} | found).items())

    def _is_due(self, graph: CapturedGraph, record: GraphRecord, args: Args) -> bool:
        record.calls += 1
        if record.calls == 1 or record.owes_backward:
            self._is_new_size(record, args)
            return True
        if graph.fault is not None:
            return False
        budget = self._context.budget
        if record.has_sizes and self._is_new_size(record, args) and budget.left() > 0:
            return True
        if record.calls < record.next_sample:
            return False
        is_early = record.next_sample == FIRST_SAMPLE  # weights that began as zeros have moved by now
        record.next_sample += min(record.next_sample, MOST_CALLS_BETWEEN)
        return (budget.left() if is_early else budget.earned()) > record.seconds

    def _is_new_size(self, record: GraphRecord, args: Args) -> bool:
        sizes = tuple((arg - 1).bit_length() for arg in args if type(arg) is int)
        is_new = sizes not in record.size_classes
        record.size_classes.add(sizes)
        record.has_sizes = bool(sizes) and len(record.size_classes) < MAX_SIZE_CLASSES
        return is_new

    def _may_draw(self, graph: CapturedGraph, call: GraphCall) -> bool:
        if graph.may_draw is None:
            if threading.active_count() == 1:  # the answer takes a run, and matters only beside other threads
                return True
            started = time.perf_counter()
            try:
                with _no_modes(), suspended():
                    graph.may_draw = call.draws(graph.eager)
            except Exception:
                graph.may_draw = True
            self._context.budget.charge(time.perf_counter() - started)
        return graph.may_draw

    def _compiles_backward(self, graph: CapturedGraph, call: GraphCall) -> bool:
        """Return whether a backward pass through the graph would compile something."""
        if not call.needs_gradient:
            return False
        try:
            with _no_modes(), call.same_draws(), suspended():
                nodes = graphs.backward_nodes(list(call.run(graph.compiled, backward=False).outputs.values()))
        except Exception:
            return True
        graph.has_run_backward = not nodes
        return bool(nodes)

    def _check(
        self, graph: CapturedGraph, record: GraphRecord, call: GraphCall, backward: bool, is_too_late: bool = False
    ) -> tuple[GraphCheck | None, bool]:
        """Check a call, and act on the verdict. Return the check unless it broke, and whether to run eagerly."""
        started, check = time.perf_counter(), None
        was_owed, record.owes_backward = record.owes_backward, False
        try:
            with _no_modes():
                check, verdict = self._judge(graph, call, backward)
        except DeviceSafeError:
            raise
        except Exception as error:
            why = "the device had no memory for a second run" if is_out_of_memory(error) else None
            verdict = unchecked(Code.GRAPH_NOT_CHECKED, why or f"the check itself failed ({brief(error)})")
        record.seconds = time.perf_counter() - started
        self._context.budget.charge(record.seconds)
        if verdict.status != "unchecked" or not record.is_checked:
            record.is_checked = verdict.status != "unchecked"
            record.why_unchecked = verdict.gaps[0].why if verdict.gaps else None
        elif was_owed:
            record.why_unchecked = f"its gradients were not compared, since {verdict.gaps[0].why}"
        if check is None or verdict.status != "fault":
            return check, False
        wrong = WrongGraph(graph, call.device, verdict, check.is_in_backward, is_too_late)
        graph.fault = wrong.explain()
        if check.written and graph.has_checkpoint():  # only a compiler can run a checkpoint that writes to its inputs
            graph.can_run_eagerly = False
        if check.draws and not graph.has_run_outside_backward:  # eager would not draw the masks of the forward pass
            graph.can_run_eagerly = False
        return check, self._on_wrong_graph(wrong)

    def _judge(self, graph: CapturedGraph, call: GraphCall, backward: bool) -> tuple[GraphCheck, Verdict]:
        wrong_ops: list[str] = []

        def note(failure: FailedCheck) -> object:
            if failure.checked.verdict.status == "fault":
                wrong_ops.append(failure.checked.call.name)
            return failure.checked.result

        def watching(
            ledger: Ledger, on_failure: Callable[[FailedCheck], object]
        ) -> contextlib.AbstractContextManager[None]:
            auditor = Auditor(ledger, Checker(keep_backups=True), on_failure, device_type=call.device.type)
            return _AuditedOps(auditor, graph, self._context).active()

        audits_ops = self._audits_ops(call.device)
        check = GraphCheck(
            graph,
            call,
            backward=backward,
            watch=lambda: watching(self._ledger, note) if audits_ops else contextlib.nullcontext(),
        )
        verdict = check.verdict()
        is_shared = bool(wrong_ops) and verdict.status == "ok" and not verdict.gaps
        if verdict.status == "fault" or is_shared:
            with call.same_draws(), suspended(), watching(Ledger(), self._on_wrong_op if is_shared else note):
                call.run(graph.eager, backward=backward)
        if wrong_ops and not is_shared:
            why = f"eager is no reference for it, since {wrong_ops[0]} is wrong there"
            return check, unchecked(Code.GRAPH_NOT_CHECKED, why)
        return check, verdict

    def _after_first_backward(self, graph: CapturedGraph, record: GraphRecord, first: _FirstCall) -> None:
        """Check the backward graph once the user's own pass has run it, and mend that pass's gradients if need be."""

        def on_backward(
            gradients: Sequence[Tensor | None], given: Sequence[Tensor | None]
        ) -> tuple[Tensor | None, ...] | None:
            for handle in handles:
                handle.remove()
            if graph.has_run_backward:
                return None
            graph.has_run_backward = record.owes_backward = True
            if torch.is_grad_enabled() or not first.is_unchanged:
                return None  # its next call is checked in full
            if first.slots is None:  # this node is a view or a wrapper's, and the compiled one may be yet to run
                autograd.after_this_backward(after_backward)
                return None
            if not self._check(graph, record, first.call, backward=True)[1]:
                return None
            # With dropout these are the gradients of another draw, which is still better than ones known to be wrong.
            with _no_modes(), first.call.same_draws():
                return first.eager_gradients(graph, gradients, given)

        def after_backward() -> None:
            if record.owes_backward and first.is_unchanged:
                self._check(graph, record, first.call, backward=True, is_too_late=True)

        handles = [node.register_hook(on_backward) for node in first.nodes]
        first.nodes = []  # a node holds its hook, so holding it from there would keep the whole graph alive


class _FirstCall:
    """A call whose backward pass is still to come."""

    def __init__(self, call: GraphCall, args: Args, outputs: Sequence[object], versions: list[int]) -> None:
        self.call, self._versions = call, versions
        roots = {i: each for i, each in enumerate(outputs) if isinstance(each, Tensor) and each.grad_fn is not None}
        self.nodes: list[Node] = list(dict.fromkeys(each.grad_fn for each in roots.values() if each.grad_fn))
        self._outputs = {output.output_nr: position for position, output in roots.items()}
        self.slots: list[int | None] | None = None  # the input that each gradient of the one compiled node belongs to
        if len(self.nodes) == 1 and self.nodes[0].name() == graphs.BACKWARD_NODE:
            inputs = {i: arg for i, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad}
            edges = {graphs.gradient_edge(arg): position for position, arg in inputs.items()}
            following = self.nodes[0].next_functions
            if all(node is None or (node, number) in edges for node, number in following):
                self.slots = [None if node is None else edges[node, number] for node, number in following]

    @property
    def is_unchanged(self) -> bool:
        tensors = self.call.tensors.values()
        return all(map(modes.has_data, tensors)) and [modules.version_of(each) for each in tensors] == self._versions

    def eager_gradients(
        self, graph: CapturedGraph, compiled: Sequence[Tensor | None], given: Sequence[Tensor | None]
    ) -> tuple[Tensor | None, ...]:
        assert self.slots is not None
        pairs = ((self._outputs.get(number), gradient) for number, gradient in enumerate(given))
        by_output = {
            position: gradient for position, gradient in pairs if position is not None and gradient is not None
        }
        right = self.call.run(graph.eager, backward=True, output_gradients=by_output).gradients
        return tuple(
            old if old is None or slot is None else right.get(slot, torch.zeros_like(old))
            for slot, old in zip(self.slots, compiled, strict=True)
        )


def describe_gap(name: str, why: str) -> str:
    return f"The code that torch.compile made of {name} was not checked in full: {why}."


def _copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def _no_modes() -> Iterator[None]:
    """Take the dispatch modes off the stack. Switching them off would also do so to those that a compiler needs."""
    stack = modes.dispatch_modes()
    modes.set_dispatch_modes([])
    try:
        yield
    finally:
        modes.set_dispatch_modes(stack)


def _why_not_now(graph: CapturedGraph, args: Args) -> str | None:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not all(type(arg) in _PLAIN_INPUTS for arg in args) or any(
        t.layout != torch.strided or t.is_nested for t in tensors
    ):
        return "some of its inputs are sparse, sharded, of a subclass or no tensors"
    if graphs.is_transformed() or modes.is_tracing() or not all(map(modes.has_data, tensors)):
        return "it runs inside a transform or a tracer"
    kinds = {device.type for device in graph.devices(args)}
    if not kinds <= devices.WITH_STORAGE:
        return f"it runs on {', '.join(sorted(kinds - devices.WITH_STORAGE))}, where each run would be compiled anew"
    if "cuda" in kinds and torch.cuda.is_current_stream_capturing():
        return "it is being captured in a CUDA graph"
    # A GPU that runs out of memory raises an error, which a check survives. The host's system ends the process.
    if kinds <= {"cpu", "mps"} and 3 * graph.bytes_of_values() > _free_host_bytes():
        return "the host has too little free memory for a second run"
    return None


def _free_host_bytes() -> float:
    with contextlib.suppress(OSError, StopIteration), open("/proc/meminfo") as lines:
        return 1024 * int(next(line for line in lines if line.startswith("MemAvailable")).split()[1])
    with contextlib.suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 4
    return 1 << 31
