"""A step that runs on the CPU gives its weights on simulated mps: in Lightning, Composer, Hugging Face and a loop."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import devicesafe
from devicesafe import testing
from devicesafe.lightning import DeviceSafe
from tests.support import refused_steps as steps
from tests.support.helpers import aten, loader, trainer
from tests.support.refused_steps import HOSTS, Net, X, Y, assert_close, error_of, lightning, line_in, loop, warnings

CASES = {
    steps.attribute: ("stray-tensor", ".weights", "register_buffer"),
    steps.list_of_losses: ("stray-tensor", ".losses[0].weight", "nn.ModuleList"),
    steps.made_in_the_step: ("stray-tensor", line_in(steps.made_in_the_step, "eye"), "device="),
    steps.indexed_by_the_device: ("stray-tensor", ".weights", "register_buffer"),
    steps.written_in_place: ("stray-tensor", ".total", "register_buffer"),
    steps.in_a_checkpoint: ("stray-tensor", ".weights", "register_buffer"),
    steps.in_float64: ("float64-narrowed", line_in(steps.in_float64, "double"), "float32"),
    steps.with_numpy: ("numpy-copied", line_in(steps.with_numpy, "numpy()"), ".cpu()"),
}
if not steps.SEES_INDEXING:
    del CASES[steps.indexed_by_the_device], CASES[steps.written_in_place], CASES[steps.made_in_the_step]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("case", CASES)
def test_it_trains_to_the_cpus_weights_with_one_warning(case, host):
    reference = host(Net(case), "cpu")
    with pytest.raises((RuntimeError, TypeError, ValueError)):
        host(Net(case), "mps")
    assert_close(host(Net(case), "mps", {"checks": []}), reference)
    code, subject, fix = CASES[case]
    (warning,) = warnings()
    assert warning.code == code
    assert warning.subject.endswith(subject)
    assert fix in warning.message
    assert warning.count >= 20


@pytest.mark.parametrize("case", CASES)
def test_it_does_so_beside_the_checks(case):
    assert_close(lightning(Net(case), "mps", {}), lightning(Net(case), "cpu"))
    assert [each.code for each in warnings()] == [CASES[case][0]]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("checks", [[], None])
@pytest.mark.parametrize(
    ("op", "words"),
    [
        ("lgamma", "net runs|Net runs"),
        ("digamma", "in the backward of"),
        ("tanh_backward", "backward"),
        ("addcdiv_", "optimizer"),
    ],
)
def test_a_missing_kernel_runs_on_the_cpu(host, checks, op, words, capsys):
    reference = host(Net(steps.with_lgamma), "cpu")
    if host is steps.transformers and op == "addcdiv_":
        op = "_fused_adamw_" if torch.__version__ >= "2.8" else op  # that is its default optimizer
    with testing.unimplemented(op) as fault:
        with pytest.raises(NotImplementedError):
            host(Net(steps.with_lgamma), "mps")
        assert fault.calls == 1
        assert_close(host(Net(steps.with_lgamma), "mps", {"checks": checks}), reference)
    (warning,) = warnings()
    assert (warning.code, warning.op) == ("op-on-cpu", f"aten::{op}")
    assert any(each in warning.message for each in words.split("|"))
    if op in ("lgamma", "digamma"):
        assert warning.subject.endswith(line_in(steps.with_lgamma, "torch.lgamma"))
        (cost,) = [event for event in devicesafe.events() if event.code == "bytes-moved"]
        assert cost.message == f"aten::{op} ran on the CPU in 20 calls, which moved 2.5 KiB."  # 20 x 2 x 16 x 4 bytes
        assert host is loop or cost.message in capsys.readouterr().err


def test_a_kernel_that_only_the_first_update_after_accumulation_needs():
    reference = lightning(Net(steps.healthy), "cpu", accumulate_grad_batches=7)
    with testing.unimplemented(aten.addcdiv_) as fault:
        assert_close(lightning(Net(steps.healthy), "mps", {"checks": []}, accumulate_grad_batches=7), reference)
    assert fault.calls


@pytest.mark.parametrize("host", [lightning, loop])
def test_float64_weights_and_buffers_are_narrowed_with_one_warning(host):
    def make():
        net = Net(lambda net, out, y: steps.healthy(net, out * net.scale, y)).double()
        net.register_buffer("scale", torch.tensor([0.5], dtype=torch.float64))
        return net

    with pytest.raises(TypeError, match="float64"):
        host(make(), "mps")
    assert_close(host(make(), "mps", {}), host(make(), "cpu"))
    assert [(each.code, each.kind) for each in warnings()] == [("float64-narrowed", "precision")]


def test_precision_64_is_never_narrowed_in_silence(capsys):
    def loss(net, out, y):
        return steps.healthy(net, out + torch.ones(4, device=out.device) + y[:, None] / 3, y)

    ours = lightning(Net(loss), "mps", {}, precision="64-true")
    assert_close(ours, lightning(Net(loss), "cpu", precision="64-true"))
    assert {each.code for each in warnings()} == {"float64-narrowed"}
    assert "WORKED AROUND. devicesafe narrowed float64" in capsys.readouterr().err


@pytest.mark.parametrize("host", HOSTS)
def test_a_layer_in_a_plain_list_is_explained_and_not_cured(host, capsys):
    net = Net(lambda net, out, y: steps.healthy(net, net.table[0](out), y))
    net.table = [nn.Linear(4, 4)]
    with error_of(RuntimeError) as raised:
        host(net, "mps", {})
    assert "same device" in str(raised.error)
    (warning,) = warnings()
    assert (warning.code, warning.subject.partition("table")[2]) == ("layer-not-registered", "[0].weight")
    assert "neither trained" in warning.message
    assert "nn.ModuleList" in warning.message
    assert host is loop or "ended with RuntimeError. A layer is in a plain list" in capsys.readouterr().err


def test_it_is_explained_so_too_where_the_program_expects_the_error():
    net = Net(lambda net, out, y: steps.healthy(net, net.table[0](out), y))
    net.table = [nn.Linear(4, 4)]
    with pytest.raises(RuntimeError, match="same device"):
        lightning(net, "mps", {})
    (warning,) = warnings()
    assert all(words in warning.message for words in ("table[0].weight", "neither trained", "nn.ModuleList"))


@pytest.mark.parametrize("host", HOSTS)
def test_a_handler_that_reports_any_crash_of_the_run_does_not_hold_the_cure_back(host):
    try:
        ours = host(Net(steps.attribute), "mps", {"checks": []})
    except Exception as error:
        ours = error
    assert isinstance(ours, Net), ours


def test_a_frozen_layer_in_a_plain_list_is_cured():
    def make():
        net = Net(lambda net, out, y: steps.healthy(net, net.table[0](out), y))
        net.table = [nn.Linear(4, 4).requires_grad_(False)]
        return net

    assert_close(lightning(make(), "mps", {}), lightning(make(), "cpu"))


@pytest.mark.parametrize("host", HOSTS)
def test_an_error_that_the_program_catches_reaches_it(host):
    def loss(net, out, y):
        try:
            out = out.double()
        except TypeError:
            net.seen.append(1.0)
        return steps.healthy(net, out, y)

    ours, stock = host(Net(loss), "mps", {}), host(Net(loss), "mps")
    assert len(ours.seen) == 20
    assert all(map(torch.equal, steps.weights_of(ours), steps.weights_of(stock)))
    assert not warnings()
    assert "refusal-caught" in [event.code for event in devicesafe.events()]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(
    ("case", "words"),
    [
        (steps.attribute, ".weights"),
        (steps.in_float64, "float64"),
        (steps.with_numpy, ".cpu()"),
        (steps.with_lgamma, "digamma"),
    ],
)
def test_never_lets_the_error_through_and_explains_it(host, case, words):
    with testing.unimplemented(aten.digamma):
        with error_of(Exception) as stock:
            host(Net(case), "mps")
        with error_of(Exception) as ours:
            host(Net(case), "mps", {"fallback": "never"})
    assert (type(ours.error), str(ours.error)) == (type(stock.error), str(stock.error))
    (warning,) = warnings()
    assert warning.code == "op-refused"
    assert "refused_steps.py:" in warning.subject
    assert words in warning.message
    assert "`fallback` is never" in warning.message


@pytest.mark.parametrize("host", HOSTS)
def test_a_first_refusal_in_a_steady_step_is_explained(host):
    if host is steps.transformers and torch.__version__ < "2.3":
        pytest.skip("once anything is compiled, torch hides this optimizer's steps, and the first watch lasts longer")

    def loss(net, out, y):
        net.seen.append(0.0)
        if len(net.seen) == 7:
            out = out * net.weights
        return steps.healthy(net, out, y)

    with error_of(RuntimeError):
        host(Net(loss), "mps", {"checks": []})
    (warning,) = warnings()
    assert warning.code == "op-refused"
    assert warning.subject.endswith(line_in(loss, "net.weights"))
    assert "On the CPU: net.weights." in warning.message
    assert "did not see" in warning.message


def test_compiled_code_is_explained():
    torch._dynamo.reset()
    with error_of(RuntimeError):
        lightning(Net(torch.compile(lambda net, out, y: (out * net.weights).sum(), backend="eager")), "mps", {})
    (warning,) = warnings()
    assert warning.code == "op-refused"
    assert "test_trainers_on_mps.py:" in warning.subject
    assert "compiled code" in warning.message
    assert "net.weights" in warning.message


class Hooks(pl.LightningModule):
    """It is healthy but for one hook, and that only in the third epoch."""

    def __init__(self, hook):
        super().__init__()
        self.net, self.hook, self.values = Net(steps.healthy), hook, []

    def read(self, hook):
        if hook == self.hook and self.current_epoch == 2:
            self.values.append(float(self.net.first.weight.detach().numpy().sum()))

    def training_step(self, batch, index):
        return self.net(*batch)

    def validation_step(self, batch, index):
        self.read("validation_step")

    def on_train_epoch_start(self):
        self.read("on_train_epoch_start")

    def on_train_epoch_end(self):
        self.read("on_train_epoch_end")

    def on_validation_epoch_end(self):
        self.read("on_validation_epoch_end")

    def configure_optimizers(self):
        return steps.optimizer_for(self)


class NoLength:
    def __iter__(self):
        return iter(loader(X, Y, batch_size=4))


@pytest.mark.parametrize(
    "hook", ["validation_step", "on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end"]
)
def test_a_hook_is_cured_in_a_later_epoch(hook):
    ours, reference = Hooks(hook), Hooks(hook)
    trainer(max_epochs=3).fit(reference, NoLength(), NoLength())
    trainer(DeviceSafe(checks=[]), max_epochs=3, accelerator="mps").fit(ours, NoLength(), NoLength())
    assert reference.values
    assert ours.values == pytest.approx(reference.values, abs=1e-5)


def test_the_evaluation_of_a_loop_is_watched_after_steady_steps():
    net = Net(steps.healthy).to("mps")
    optimizer = steps.optimizer_for(net)
    with devicesafe.guard(checks=[]):
        for _ in range(20):
            net(X.to("mps"), Y.to("mps")).backward()
            optimizer.step()
        assert torch._C._len_torch_function_stack() == 0
        net.eval()
        assert net.first.bias.detach().numpy().tolist() == net.first.bias.tolist()
