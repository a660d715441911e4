"""Checks keep within a device's memory and the user's patience, and leave alone what other code shares with them."""

import contextlib
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import devicesafe
from devicesafe import testing
from devicesafe._checks.ops import reproducer, schedule, timetable
from devicesafe._core import terminal, torch_state
from devicesafe._core.dispatch import threads
from devicesafe._core.dispatch.call import Call
from devicesafe._core.dispatch.optimizer_steps import after_optimizer_steps
from devicesafe._core.rules import probes, probing
from devicesafe._verify import device_limits, snapshot
from devicesafe._verify.checker import Checker
from devicesafe._verify.digests import Digests
from devicesafe.lightning import DeviceSafe
from tests.support.costs import GIB, Cost, Counting, call_of, meta
from tests.support.helpers import WARNINGS, aten, events, scaled, trainer
from tests.support.training import Training, data

MPS, CUDA = torch.device("mps", 0), torch.device("cuda", 0)


@pytest.fixture
def free_on_cuda(monkeypatch):
    return lambda size: monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (size, 80 * GIB))


def test_tiles_on_cuda_are_as_large_as_its_free_memory_allows(free_on_cuda):
    free_on_cuda(40 * GIB)
    assert device_limits.tile_elements(CUDA) == 1 << 26
    free_on_cuda(GIB // 4)
    assert device_limits.tile_elements(CUDA) == 1 << 23
    free_on_cuda(GIB // 32)
    with pytest.raises(device_limits.TooLargeError):
        device_limits.tile_elements(CUDA)


def test_the_digests_of_a_billion_weights_take_few_kernels(free_on_cuda, monkeypatch):
    free_on_cuda(40 * GIB)
    elements = device_limits.tile_elements(CUDA)
    monkeypatch.setattr(device_limits, "tile_elements", lambda device: elements)
    monkeypatch.setattr(device_limits, "MAX_SECONDS", float("inf"))
    tensors = [[meta(16384, 4096, dtype=torch.float32)] for _ in range(3)]
    cost = Cost()
    with Counting(cost):
        Digests([Call(aten._foreach_addcdiv_.Scalar, (*tensors, 0.1))], lambda call: None)
    assert 0 < 15 * cost.kernels < 1500  # a billion weights are 15 such tensors
    assert cost.largest <= GIB // 8


def large_update():
    return Call(aten.add_.Tensor, (torch.randn(64, 512, device=MPS), torch.randn(64, 512, device=MPS)))


def test_with_no_memory_to_spare_nothing_is_copied_on_the_device(small_limits, monkeypatch):
    monkeypatch.setattr(device_limits, "spare_bytes", lambda device: 0)
    call = large_update()
    with testing.inject(aten.add_, lambda real, *args: real(*args).mul_(2)) as fault:
        checked = Checker(keep_backups=True).check(call)
    assert fault.calls == 1  # no tile ran there
    assert checked.verdict.status == "fault"
    assert not checked.undo()


@pytest.mark.parametrize("backup_bytes", [0, GIB], ids=["digests", "scan"])
def test_a_call_that_runs_out_of_time_is_said_to_be_sampled(small_limits, monkeypatch, backup_bytes):
    monkeypatch.setattr(snapshot, "MAX_BACKUP_BYTES", backup_bytes)
    assert Checker().check(large_update()).sees_all
    monkeypatch.setattr(device_limits, "MAX_SECONDS", 0)
    checked = Checker().check(large_update())
    assert not checked.sees_all
    assert ["too long" in gap.why for gap in checked.verdict.gaps] == [True]


def test_new_ops_wait_once_a_step_has_passed_its_deadline(monkeypatch):
    monkeypatch.setattr(timetable, "MAX_STEP_SECONDS", 0)
    monkeypatch.setattr("devicesafe._core.sampling.HEAD_START", 0)
    callback = DeviceSafe(audit_budget=1e-9)
    trainer(callback, accelerator="mps").fit(Training(), data(2))
    assert "budget-spent" in [event.code for event in devicesafe.events()]
    assert "NO OPS CHECKED" in str(callback.report)


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_step_with_slow_checks_shows_its_progress(monkeypatch, capsys, is_slow):
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(schedule, "QUIET_SECONDS", 0 if is_slow else float("inf"))
    trainer(DeviceSafe(), accelerator="mps").fit(Training(), data(1))
    assert ("checking this step's ops" in capsys.readouterr().err) == is_slow


def test_a_large_call_of_cudnn_is_not_run_again_on_its_device(small_limits, monkeypatch):
    gru, x = torch.nn.GRU(4, 4).requires_grad_(False), torch.randn(5, 64, 4)
    right = [each.to(MPS) for each in gru(x)]
    operands = {"input": x.to(MPS), "hx": torch.zeros(1, 64, 4, device=MPS)}
    weights = [each.to(MPS) for each in gru.parameters()]
    call = call_of("_cudnn_rnn", **operands, weight=weights, weight_stride0=4, mode=3, num_layers=1, batch_sizes=[])
    with testing.inject(aten.sigmoid_, scaled(1)) as on_device:
        checked = Checker().check(call, lambda each: (*right, None, None, None))
    assert not on_device.calls
    assert checked.verdict.status == "ok"
    assert checked.sees_all


def test_a_random_stream_is_set_only_if_it_has_moved(monkeypatch):
    sets, set_state = [], torch.mps.set_rng_state
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state: sets.append(set_state(state)))
    with torch_state.kept_random_streams(MPS):
        torch.ones(1, device=MPS)
    assert not sets
    with torch_state.kept_random_streams(MPS):
        drawn = torch.rand(4, device=MPS)
    assert torch.equal(torch.rand(4, device=MPS), drawn)


@contextlib.contextmanager
def capturing():
    """Have torch say that this thread is capturing a CUDA graph, to devicesafe alone."""
    cuda = types.SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_state, "torch", types.SimpleNamespace(cuda=cuda))
        yield


def test_nothing_is_read_while_a_cuda_graph_is_captured():
    class Capturing(Training):
        def training_step(self, batch, index):
            optimizer = self.optimizers().optimizer
            optimizer.found_inf = torch.zeros((), device=MPS)
            with capturing(), testing.counting() as self.counts:
                self.step(self, *batch).backward()
                optimizer.step()

        def configure_optimizers(self):
            return Fused(self.parameters(), {"lr": 0.1})

    class Fused(torch.optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data.sub_(weight.grad * (1 - self.found_inf), alpha=0.1)

    module = Capturing()
    module.automatic_optimization = False
    trainer(DeviceSafe(), accelerator="mps", precision="bf16-true").fit(module, data(1))
    assert (module.counts.to_host, module.counts.items) == (0, 0)


def test_optimizer_steps_are_heard_of_outside_a_capture():
    heard, optimizer = [], torch.optim.SGD([torch.ones(1)], 0.1)
    with after_optimizer_steps(heard.append):
        with capturing():
            optimizer.step()
        optimizer.step()
    assert heard == [optimizer]


def test_work_in_a_clean_thread_has_float32_and_other_threads_keep_their_default():
    def work():
        made = [torch.ones(1), torch.tensor([0.1]), torch.nn.Linear(1, 1).weight, torch.arange(2), torch.full((1,), 1)]
        return torch.get_default_dtype(), [each.dtype for each in made]

    with torch_state.default_dtype(torch.bfloat16):
        assert threads.run(work, MPS, 60) == (torch.bfloat16, [torch.float32] * 3 + [torch.int64] * 2)


@pytest.mark.once
def test_probes_give_the_same_under_a_16_bit_default_dtype():
    names = [name for name in probes.NAMES if name.startswith("mps-") and name not in probes.SLOW]
    right = probing.results(names, MPS)
    with torch_state.default_dtype(torch.bfloat16):
        found = probing.results(names, MPS)
    assert {name: each.result for name, each in found.items()} == {name: each.result for name, each in right.items()}


@pytest.mark.parametrize("has_other_thread", [False, True])
def test_tf32_is_switched_off_for_a_check_only_if_no_thread_would_notice(monkeypatch, has_other_thread):
    switched, set_precision, done = [], torch.set_float32_matmul_precision, threading.Event()
    other = threading.Thread(target=lambda: done.wait())
    set_precision("medium")
    try:
        if has_other_thread:
            other.start()
        monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda name: switched.append(set_precision(name)))
        with testing.inject(aten.mm, scaled(2)):
            trainer(DeviceSafe(), accelerator="mps").fit(Training(step=lambda m, x: (m.net(x) @ x.t()).mean()), data(1))
    finally:
        done.set()
        set_precision("highest")
    assert bool(switched) != has_other_thread
    assert "aten::mm" in [event.op for event in events(*WARNINGS)]


@pytest.mark.parametrize(("factor", "status"), [(1.1, "doubtful"), (2, "fault")])
def test_beside_another_thread_only_a_gross_error_under_tf32_is_a_fault(monkeypatch, factor, status):
    monkeypatch.setattr(threads, "is_only_computing_thread", lambda: False)
    call = Call(aten.mm.default, (torch.randn(8, 8, device=MPS), torch.randn(8, 8, device=MPS)))
    torch.set_float32_matmul_precision("high")
    try:
        with testing.inject(aten.mm, scaled(factor)):
            assert Checker(tf32_device="cuda").check(call).verdict.status == status
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_pool_counts_as_computing_while_its_task_has_no_python_frame():
    held = threading.Lock()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert eventually(threads.is_only_computing_thread)
        with held:
            task = pool.submit(held.acquire)
            assert eventually(lambda: task.running() and not threads.is_only_computing_thread())


def eventually(holds):
    return any(holds() or time.sleep(0.01) for _ in range(1000))


@pytest.mark.parametrize(
    ("op", "work", "is_tried"),
    [
        (aten.tanh, torch.tanh, True),
        (aten.index_select, lambda x: x.index_select(0, torch.tensor([1, 0], device=MPS)), False),
        (aten.binary_cross_entropy, lambda x: torch.nn.functional.binary_cross_entropy(x, x.round()), False),
    ],
)
def test_made_up_values_reach_no_op_whose_assert_would_end_the_process(monkeypatch, op, work, is_tried):
    monkeypatch.setattr(reproducer, "_DIE_OF_AN_ASSERT", ("mps",))
    real_values, given = torch.rand(8).to(MPS), []

    def doubled(real, x, *args):
        given.append(x.cpu())
        return real(x, *args) * 2

    with testing.inject(op, doubled), devicesafe.audit() as report:
        work(real_values)
    assert [each.shows_fault for each in report.reproducers] == [is_tried or None]
    assert any(not torch.equal(each, real_values.cpu()) for each in given) == is_tried
