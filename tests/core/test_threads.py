"""Runs that overlap in threads, and threads that have nothing to do with us."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torchmetrics import SumMetric

import devicesafe
from devicesafe.lightning import DeviceSafe
from tests.support.helpers import rule_file, trainer
from tests.support.leaks import leaks
from tests.support.steps import Works, in_steps


@pytest.mark.parametrize("start", ["callback", "guard"])
def test_another_threads_ops_are_right_while_runs_start_and_end(start, tmp_path):
    rule = rule_file(tmp_path, 'device = "cpu"\nops = ["addmm"]\nwhen = "beta == 7"')
    net, x, stop = torch.nn.Linear(16, 16), torch.randn(4, 16), threading.Event()
    right = net(x)

    def serve():
        calls = 0
        while not stop.is_set():
            assert torch.equal(net(x), right)
            calls += 1
        return calls

    with ThreadPoolExecutor() as pool:
        server = pool.submit(serve)
        try:
            for _ in range(25 if start == "callback" else 100):
                if start == "callback":
                    in_steps(lambda: net(x), DeviceSafe(catalog=rule), stage="test")
                else:
                    with devicesafe.guard(catalog=rule):
                        net(x)
        finally:
            stop.set()
        assert server.result() > 100


def assert_compiling_works():
    torch._dynamo.reset()
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.ones(2))
    assert graphs


def test_two_trainers_where_the_first_to_start_ends_first(tmp_path):
    first_is_in, second_is_in, first_is_done = (threading.Event() for _ in range(3))

    def fit(name, announce, wait_for):
        def work():
            announce.set()
            assert wait_for.wait(60)
            getattr(module, name).update(torch.ones(2).bfloat16())

        module = Works(work)
        setattr(module, name, SumMetric())
        trainer(DeviceSafe(audit="always", log_file=tmp_path / name)).fit(module, range(1))

    with ThreadPoolExecutor() as pool:
        first = pool.submit(fit, "first", first_is_in, second_is_in)
        assert first_is_in.wait(60)
        second = pool.submit(fit, "second", second_is_in, first_is_done)
        first.result()
        first_is_done.set()
        second.result()
    assert leaks() == []
    assert_compiling_works()
    for name in ("first", "second"):
        lines = map(json.loads, (tmp_path / name).read_text().splitlines())
        assert {line["subject"] for line in lines if line["count"]} == {name}


def test_wrapped_metrics_that_are_checked_in_four_threads():
    barrier = threading.Barrier(4, timeout=60)

    class Waiting(SumMetric):
        def update(self, value):
            barrier.wait()
            super().update(value)

    def total(number):
        metric = devicesafe.wrap(Waiting(), audit="always")
        for size in range(1, 6):
            metric.update(torch.full((size,), float(number)))
        return metric.compute().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(4))) == [0, 15, 30, 45]
    assert leaks() == []
    assert_compiling_works()


def test_a_metric_leaves_tf32_alone_while_another_thread_may_compute():
    class Reads(SumMetric):
        def update(self, value):
            levels.append(torch.get_float32_matmul_precision())

    def work_of_the_users():
        stop.wait()

    levels, stop, metric = [], threading.Event(), devicesafe.wrap(Reads())
    torch.set_float32_matmul_precision("medium")
    try:
        metric.update(1.0)
        (other := threading.Thread(target=work_of_the_users)).start()
        metric.update(1.0)
        stop.set(), other.join()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert levels == ["highest", "medium"]
    assert "precision-not-checked" in [event.code for event in devicesafe.events()]
