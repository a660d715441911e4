"""The peak memory of Perplexity on bfloat16 logits of [8, 512, 32000], beyond the logits themselves."""

import resource
import sys
from collections.abc import Iterator

import torch
from torchmetrics.text import Perplexity

from benchmarks.timing import Row, answer, child
from devicesafe import wrap


def perplexity() -> Iterator[Row]:
    (ours,), (stock,) = (answer(child(__name__, kind)) for kind in ("wrapped", "stock"))
    yield Row("Perplexity on large bf16 logits, peak memory", ours, 64, f"stock takes {stock:.0f} MiB", " MiB")


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


if __name__ == "__main__":
    metric = wrap(Perplexity()) if sys.argv[1] == "wrapped" else Perplexity()
    logits, target = torch.empty(8, 512, 32000, dtype=torch.bfloat16).uniform_(), torch.randint(32000, (8, 512))
    metric(logits[:1, :2], target[:1, :2])
    before = _peak_mib()
    metric.update(logits, target)
    metric(logits, target)
    print(_peak_mib() - before)
