"""The losses that Hugging Face's Trainer scales, averages and logs itself."""

import inspect

import pytest
import torch
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAccuracy

from tests.support.helpers import ROOT, on_two_ranks, python
from tests.support.logging_runs import figures, warnings

pytest.importorskip("accelerate")
hf = pytest.importorskip("transformers")
COUNTS_ITEMS = "num_items_in_batch" in inspect.signature(hf.Trainer.compute_loss).parameters
needs_counts = pytest.mark.skipif(not COUNTS_ITEMS, reason="this Trainer has no num_items_in_batch")


def make(model, rows, is_on=True, trainer=hf.Trainer, compute_metrics=None, **arguments):
    from devicesafe.transformers import DeviceSafe

    if "eval_strategy" in arguments and not hasattr(hf.TrainingArguments, "eval_strategy"):
        arguments["evaluation_strategy"] = arguments.pop("eval_strategy")
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    arguments = hf.TrainingArguments("out", **quiet | arguments)
    parts = {"train_dataset": rows, "eval_dataset": rows, "compute_metrics": compute_metrics}
    return trainer(model, arguments, callbacks=[DeviceSafe()] * is_on, **parts)


class Tagger(torch.nn.Module):
    def __init__(self, by_row=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.by_row = torch.nn.Embedding(4, 4), by_row

    def forward(self, input_ids, labels):
        logits = self.table(input_ids) * 3
        if self.by_row:
            losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
            return {"loss": (losses.sum(1) / labels.ne(-100).sum(1)).mean(), "logits": logits}
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def uneven_rows():
    """Rows have 5 to 40 labels, and the short ones have other tokens than the long ones."""
    rows = []
    for length in torch.randint(5, 41, (32,), generator=torch.Generator().manual_seed(0)).tolist():
        ids = torch.arange(40) % 2 + 2 * (length > 20)
        rows.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(40) >= length, -100)})
    return rows


def with_seeded_weights(model):
    """Releases of transformers draw the weights in different orders."""
    torch.manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        torch.nn.init.normal_(weight, std=0.6)
    return model


def gpt():
    sizes = {"vocab_size": 4, "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    return with_seeded_weights(hf.GPT2LMHeadModel(hf.GPT2Config(**sizes)))


def llama():
    sizes = {
        "vocab_size": 4,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    return with_seeded_weights(hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)))


@pytest.mark.parametrize(("model", "shift"), [(Tagger, 0), (gpt, 1), (llama, 1)])
@pytest.mark.parametrize("batch_size", [1, 32])
def test_eval_loss_is_told_where_it_depends_on_the_batch_size(model, shift, batch_size):
    rows, model = uneven_rows(), model()
    logged = make(model, rows, per_device_eval_batch_size=batch_size).evaluate()["eval_loss"]
    batch = torch.utils.data.default_collate(rows)
    logits = model.double()(**batch)["logits"][:, : 40 - shift]
    true = F.cross_entropy(logits.transpose(1, 2), batch["labels"][:, shift:]).item()
    # For GPT-2, some releases count the first label of each row, which is not scored, even in a single batch.
    assert abs(logged / true - 1) > 0.01 or batch_size == 32
    if logged == pytest.approx(true, rel=1e-4):
        assert not warnings()
    else:
        found = figures(r"It is #, where the mean over all labels is #\.", warnings()["eval-loss-unweighted"])
        assert found == pytest.approx([logged, true], rel=1e-3)


def test_a_loss_that_is_a_mean_over_rows_is_sound():
    make(Tagger(by_row=True), uneven_rows(), per_device_eval_batch_size=2).evaluate()
    assert not warnings()


def test_the_best_model_is_chosen_by_such_a_loss():
    options = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 4, "metric_for_best_model": "loss"}
    make(Tagger(), uneven_rows(), per_device_eval_batch_size=1, learning_rate=0.05, **options).train()
    message = warnings()["monitored-value-off"].message
    assert message.startswith("The choice of the best model goes by eval_loss")
    assert "would have picked the same: step 4" in message


class Classifier(torch.nn.Module):
    def __init__(self, how):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.how = torch.nn.Linear(4, 2), how

    def forward(self, x, labels, **kwargs):
        logits = self.net(x)
        total, count = F.cross_entropy(logits, labels, reduction="sum"), kwargs.get("num_items_in_batch")
        losses = {
            "ignores": lambda: F.cross_entropy(logits, labels),
            "divides": lambda: total / count,
            "divides by a number": lambda: F.cross_entropy(logits, labels) * len(labels) / int(count),
            "knows the steps": lambda: F.cross_entropy(logits, labels) / 4,
            "sums": lambda: total,
            "knows the rows": lambda: F.cross_entropy(logits, labels) * len(labels) / 32,
            "sums, and knows the rows": lambda: total / 32,
            "takes a mean over its rows": lambda: total / len(labels),
            "takes a mean over its mask": lambda: total / labels.ge(0).sum().clamp(min=1),
        }
        return {"loss": losses[self.how](), "logits": logits}


def points():
    x = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    return [{"x": row, "labels": int(row[0] > 0)} for row in x]


@needs_counts
@pytest.mark.parametrize("how", ["ignores", "takes a mean over its rows", "takes a mean over its mask"])
def test_a_model_that_takes_the_count_and_ignores_it(how):
    run = make(Classifier(how), points(), gradient_accumulation_steps=4, max_steps=1)
    run.train()
    whole = make(Classifier("ignores"), points(), False, per_device_train_batch_size=32, max_steps=1)
    whole.train()
    logged, true = run.state.log_history[0], whole.state.log_history[0]
    found = figures(
        r"logged as #, and should be about #\. .* is #, and should be about #\.", warnings()["loss-misscaled"]
    )
    assert found == pytest.approx([logged["loss"], true["loss"], logged["grad_norm"], true["grad_norm"]], rel=1e-3)
    assert logged["loss"] == pytest.approx(4 * true["loss"], rel=1e-3)


@needs_counts
@pytest.mark.parametrize(
    "how",
    [
        "divides",
        "divides by a number",
        "knows the steps",
        "knows the rows",
        "sums",
        "sums, and knows the rows",
        "is excused",
    ],
)
def test_losses_that_accumulation_scales_rightly(how):
    run = make(Classifier(how.replace("is excused", "ignores")), points(), gradient_accumulation_steps=4, max_steps=1)
    run.model_accepts_loss_kwargs = how != "is excused"
    run.train()
    assert not warnings()


@pytest.mark.parametrize("is_filtered", [True, False])
def test_a_loss_that_is_not_finite_is_logged_as_zero(is_filtered):
    rows = [{**row, "x": row["x"] * torch.inf} for row in points()]
    run = make(Classifier("ignores"), rows, max_steps=2, logging_nan_inf_filter=is_filtered)
    run.train()
    assert (run.state.log_history[0]["loss"] == 0) == is_filtered
    assert set(warnings()) == {"loss-not-finite", "bad-loss-hidden"} - ({"bad-loss-hidden"}, set())[is_filtered]


@pytest.mark.parametrize("resets", [True, False])
def test_a_metric_in_compute_metrics(resets):
    accuracy = MulticlassAccuracy(2, average="micro")

    def compute_metrics(outputs):
        accuracy.update(torch.tensor(outputs.predictions), torch.tensor(outputs.label_ids))
        values = {"accuracy": accuracy.compute().item()}
        if resets:
            accuracy.reset()
        return values

    options = {"eval_strategy": "steps", "eval_steps": 4, "max_steps": 12, "learning_rate": 0.1}
    make(Classifier("ignores"), points(), compute_metrics=compute_metrics, **options).train()
    assert [event.subject for event in warnings().values()] == ([] if resets else ["eval_accuracy"])


ON_TWO_RANKS = """
import os
from tests.checks.logged.test_transformers import *
for how in ("divides", "ignores"):
    loss = make(Classifier(how), points(), ddp_backend="gloo").evaluate()["eval_loss"]
    if os.environ["RANK"] == "0":
        print("result", loss, *warnings())
torch.distributed.barrier()
"""


@needs_counts
@pytest.mark.once
def test_eval_loss_that_is_multiplied_by_the_ranks(tmp_path):
    (tmp_path / "evaluate.py").write_text(ON_TWO_RANKS)
    done = python(*on_two_ranks(), "evaluate.py", env={"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"})
    right, wrong = (line.split()[1:] for line in done.stdout.splitlines() if line.startswith("result"))
    assert float(wrong[0]) == pytest.approx(2 * float(right[0]), rel=1e-4)
    assert (right[1:], wrong[1:]) == ([], ["loss-misscaled"])
