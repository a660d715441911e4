"""Train a small LSTM language model three times, and plot its perplexity.

On the CPU; on simulated mps with a wrong `lstm_mps_backward` planted; and there again with the callback. The text is
the Python language reference, which ships with Python. Needs Linux, a C++ compiler, Lightning and matplotlib.
"""

import argparse
import collections
import logging
import re
import warnings
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import lightning.pytorch as pl
import torch
from matplotlib.figure import Figure
from torch.utils.data import DataLoader
from torchmetrics.text import Perplexity

from devicesafe import testing
from devicesafe.lightning import DeviceSafe

WORDS, WIDTH, LENGTH = 1000, 64, 16


class LanguageModel(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(WORDS, WIDTH)
        self.lstm = torch.nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.head = torch.nn.Linear(WIDTH, WORDS)
        self.perplexity = Perplexity()
        self.curve: list[float] = []

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embed(words[:, :-1]))[0])

    def training_step(self, words: torch.Tensor, index: int) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self(words).flatten(0, 1), words[:, 1:].flatten())

    def validation_step(self, words: torch.Tensor, index: int) -> None:
        self.perplexity.update(self(words), words[:, 1:])

    def on_validation_epoch_end(self) -> None:
        self.curve.append(self.perplexity.compute().item())
        self.perplexity.reset()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.005)


def passages() -> torch.Tensor:
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.lower().split("\n\n"))
    words = re.findall(r"[a-z]+|[.,]", " ".join(paragraphs))
    numbers = {word: i for i, (word, _) in enumerate(collections.Counter(words).most_common(WORDS - 1), 1)}
    rows = torch.tensor([numbers.get(word, 0) for word in words]).unfold(0, LENGTH + 1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def reversed_time(real: Callable[..., Any], grad_y: torch.Tensor, *args: Any) -> Any:
    """The planted fault: the incoming gradient is read with its time steps in reverse."""
    return real(grad_y.flip(1), *args)


def train(accelerator: str, callbacks: list[pl.Callback], epochs: int) -> list[float]:
    rows = passages()
    torch.manual_seed(0)
    model = LanguageModel()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(
        accelerator=accelerator, callbacks=callbacks, max_epochs=epochs, num_sanity_val_steps=0, **quiet
    )
    trainer.fit(model, DataLoader(rows[256:], 64), DataLoader(rows[:256], 64))
    return model.curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--plot", default="lstm-perplexity.png", help="where to write the plot")
    args = parser.parse_args()
    for name in ("lightning.pytorch", "lightning.fabric", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    testing.simulate_mps()

    curves = {"CPU": train("cpu", [], args.epochs)}
    with testing.inject(torch.ops.aten.lstm_mps_backward, reversed_time) as fault:
        curves["simulated mps, wrong kernel"] = train("mps", [], args.epochs)
        assert fault.calls
        curves["the same, with DeviceSafe()"] = train("mps", [DeviceSafe()], args.epochs)

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    styles = [
        {"color": "0.7", "linewidth": 6},
        {"color": "#c0392b", "marker": "x"},
        {"color": "#1f5fa8", "marker": "o"},
    ]
    for (label, curve), style in zip(curves.items(), styles, strict=True):
        axes.plot(range(1, len(curve) + 1), curve, label=label, **style)
        print(f"{label:30}{curve[-1]:10.2f}")
    axes.set(xlabel="epoch", ylabel="held-out perplexity", title="An LSTM with a wrong lstm_mps_backward planted")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()
