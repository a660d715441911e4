"""`devicesafe run`, on scripts that know nothing of it."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest

from devicesafe.cli import main
from tests.support.faults import needs_fault
from tests.support.helpers import ROOT, python

MEAN = """
import torch, torchmetrics
def mean():
    metric = torchmetrics.MeanMetric().to(torch.bfloat16)
    for _ in range(600):
        metric.update(torch.tensor(2.5, dtype=torch.bfloat16))
    return float(metric.compute())
"""
RUN = ("-m", "devicesafe", "run")


def script(folder, *parts, name="script.py"):
    (folder / name).write_text("\n".join(map(textwrap.dedent, parts)))
    return folder / name


@pytest.mark.once
def test_arguments_streams_and_the_exit_status_are_the_scripts(tmp_path):
    body = "import sys; print(__name__, sys.argv[1:], sys.path[0], input(), 'torch' in sys.modules); sys.exit(7)"
    words = ["--fallback", "x", "--", "-m", "a b", "--help"]
    command = [sys.executable, *RUN, "--fallback", "never", script(tmp_path, body), *words]
    done = subprocess.run(command, input="typed\n", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, f"__main__ {words} {tmp_path} typed False\n")
    assert done.stderr == "devicesafe: NOT COVERED. The script never imported torch, so nothing was checked.\n"


@pytest.mark.once
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGUSR1, 3), (signal.SIGTERM, -signal.SIGTERM)])
def test_signals_reach_the_script(tmp_path, sent, status):
    body = """
    import signal, sys, time
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
    print(flush=True)
    time.sleep(60)
    """
    with subprocess.Popen([sys.executable, *RUN, script(tmp_path, body)], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(sent)
        assert process.wait() == status


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "run needs a script"),
        (["missing.py"], "missing.py: no such script"),
        (["--catalog", "missing.toml", __file__], "missing.toml"),
    ],
)
def test_bad_usage(capsys, words, message):
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.once
def test_metrics_are_protected_in_the_script_and_in_its_children(tmp_path):
    children = """
    import multiprocessing, os, subprocess, sys
    if __name__ == "__main__":
        os.mkdir("elsewhere"), os.chdir("elsewhere")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            spawned = pool.apply(mean)
        command = [sys.executable, "-c", "import devicesafe._core.metrics.states, script; print(script.mean())"]
        print(mean(), spawned, float(subprocess.check_output(command, cwd="..")), sys.own_site)
    """
    (tmp_path / "site").mkdir()
    script(tmp_path / "site", "import sys; sys.own_site = 'kept'", name="sitecustomize.py")
    done = python(
        *RUN, "--log-file", "log.jsonl", script(tmp_path, MEAN, children), env={"PYTHONPATH": str(tmp_path / "site")}
    )
    assert done.stdout == "2.5 2.5 2.5 kept\n"
    assert "summary of the script" in done.stderr
    assert "Checked: 1 metric" in done.stderr
    assert json.loads((tmp_path / "log.jsonl").read_text().splitlines()[0])["subject"] == "MeanMetric"


@pytest.mark.once
def test_switched_off_it_says_so_and_the_value_is_wrong(tmp_path):
    done = python(*RUN, script(tmp_path, MEAN, "print(mean())"), env={"DEVICESAFE": "0"})
    assert done.stdout == "4.0\n"
    assert "runs unprotected" in done.stderr


@pytest.mark.once
def test_a_real_fault_is_repaired_and_modules_are_left_alone(tmp_path):
    needs_fault("nll-loss2d-fp16-mean")
    body = """
    import torch
    print(torch.nn.Module.__call__ is torch.nn.Module._wrapped_call_impl)
    scores = torch.full((4, 5, 160, 160), -2.0).half()
    print(float(torch.nn.functional.nll_loss(scores, torch.zeros(4, 160, 160, dtype=torch.int64))))
    """
    path, env = script(tmp_path, body), {"DEVICESAFE_CACHE_DIR": str(tmp_path)}
    assert python(path).stdout != "True\n2.0\n"
    done = python(*RUN, path, env=env)
    assert done.stdout == "True\n2.0\n"
    assert "[repair]" in done.stderr


LOOP = """
import contextlib, sys, torch
from devicesafe import testing
from tests.support.helpers import scaled
testing.simulate_mps()

def train(device):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)).to(device)
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    for _ in range(20):
        loss = net(torch.randn(16, 4).to(device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return torch.cat([p.detach().cpu().flatten() for p in net.parameters()])

with contextlib.ExitStack() as stack:
    ops = torch.ops.aten
    faults = [stack.enter_context(testing.inject(op, scaled(1.5))) for op in (ops.tanh, ops.tanh_backward, ops.sqrt)]
    distance = (train("mps") - train("cpu")).abs().max()
assert all(fault.calls for fault in faults)
print(float(distance), torch.nn.Module.__call__ is torch.nn.Module._wrapped_call_impl)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the simulated device needs Linux")
def test_unlisted_faults_in_a_plain_loop_are_repaired_on_simulated_mps(tmp_path):
    path, env = script(tmp_path, LOOP), {"PYTHONPATH": str(ROOT)}
    assert float(python(path, env=env).stdout.split()[0]) > 0.05
    done = python(*RUN, "--log-file", "log.jsonl", path, env=env)
    distance, is_unpatched = done.stdout.split()
    assert float(distance) < 1e-5
    assert is_unpatched == "True"
    events = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert {e["op"] for e in events if e["kind"] == "repair"} == {"aten::tanh", "aten::tanh_backward", "aten::sqrt"}


@pytest.mark.parametrize(
    "compiled", ["torch.compile(net, backend=count)", "torch.compile(lambda x: net(x), backend=count)"]
)
def test_a_compiled_model_stays_compiled_and_is_said_to_be_unchecked(tmp_path, compiled):
    body = f"""
    import torch
    runs = []
    def count(graph, inputs):
        return lambda *args: (runs.append(1), graph(*args))[1]
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    model, optimizer = {compiled}, torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(4):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    print(len(runs) >= 4)
    """
    done = python(*RUN, "--audit", "always", "--log-file", "log.jsonl", script(tmp_path, body))
    assert done.stdout == "True\n"
    assert '"script-compiles"' in (tmp_path / "log.jsonl").read_text()
    assert "The script compiles" in (tmp_path / "log.jsonl").read_text()


def test_a_composer_script_gets_the_callback(tmp_path):
    pytest.importorskip("composer")
    body = """
    import torch, torchmetrics
    from tests.support import composer_models as composing
    def update(model, batch, outputs, metric):
        metric.update(torch.full((3,), 300.0).half(), torch.zeros(3).half())
    print(composing.evaluated(composing.Model(torchmetrics.MeanSquaredError, update)))
    """
    path, env = script(tmp_path, body), {"PYTHONPATH": str(ROOT)}
    done = python(*RUN, "--log-file", "log.jsonl", path, env=env)
    assert done.stdout == "90000.0\n"
    assert '"kind": "upcast", "subject": "eval_metrics.eval.value"' in (tmp_path / "log.jsonl").read_text()
    assert done.stderr.count("devicesafe summary") == 1
    assert python(path, env=env).stdout == "inf\n"


@pytest.mark.skipif(sys.platform != "linux", reason="the simulated device needs Linux")
@pytest.mark.once
def test_training_on_simulated_mps_is_audited_after_work_on_the_cpu(tmp_path):
    path = script(tmp_path, LOOP.replace('train("mps") - train("cpu")', 'train("cpu") - train("mps")'))
    done = python(*RUN, path, env={"PYTHONPATH": str(ROOT)})
    assert "[repair]" in done.stderr
    assert "aten::tanh_backward" in done.stderr
    assert "steps audited" in done.stderr


@pytest.mark.once
@pytest.mark.skipif(sys.platform != "linux", reason="the simulated device needs Linux")
def test_the_loss_and_generate_are_audited_too(tmp_path):
    body = """
    import torch, transformers
    from devicesafe import testing
    from tests.support.helpers import aten, scaled
    testing.simulate_mps()

    def work(device):
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, initializer_range=1.0)
        model, words = transformers.GPT2LMHeadModel(config).to(device).eval(), torch.randint(50, (2, 6)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loss = torch.nn.functional.cross_entropy(model(words).logits.flatten(0, 1), words.flatten())
        loss.backward()
        optimizer.step()
        return round(loss.item(), 3), model.generate(words, max_new_tokens=4, pad_token_id=0).tolist()

    with testing.inject(aten._log_softmax, scaled(2)), testing.inject(aten.argmax, scaled(0)):
        print([ours == right for ours, right in zip(work("mps"), work("cpu"))])
    """
    path, env = script(tmp_path, body), {"PYTHONPATH": str(ROOT)}
    assert python(path, env=env).stdout == "[False, False]\n"
    assert python(*RUN, path, env=env).stdout == "[True, True]\n"


def test_the_command_imports_no_torch_before_the_script():
    def imports_torch(*words):
        return " torch\n" in python("-X", "importtime", "-m", "devicesafe", *words).stderr

    assert not imports_torch("run", "-c", "pass")
    assert imports_torch("explain", "op-wrong")
