"""Widening small integers for the metrics that do arithmetic on their inputs: in uint8, 3 - 5 is 254."""

from __future__ import annotations

import torch

SMALL = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32})

# By the start of a module's name. Others take integers for labels, masks or a network's images, and need them so.
_WIDE_DTYPES = {
    "torchmetrics.regression.": torch.int64,
    "torchmetrics.pairwise.": torch.int64,
    "torchmetrics.audio.": torch.float32,
    "torchmetrics.shape.": torch.float32,
    **{
        f"torchmetrics.image.{name}": torch.float32
        for name in ("_deprecated", "d_lambda", "d_s", "ergas", "gradients", "psnr", "qnr", "rase", "rmse_sw")
    },
    **{f"torchmetrics.image.{name}": torch.float32 for name in ("sam", "scc", "ssim", "tv", "uqi", "vif")},
    **{f"torcheval.metrics.{name}": torch.float32 for name in ("regression.", "image.psnr")},
    **{f"ignite.metrics.{name}": torch.float32 for name in ("mean_absolute", "mean_squared", "mean_pairwise")},
    "ignite.metrics.regression.": torch.float32,
}


def wide_dtype_for(function: object) -> torch.dtype | None:
    """Return the dtype in which an `update` or a functional metric should get small integers, if it is known to."""
    module = str(getattr(function, "__module__", "")).replace(".functional.", ".")
    return next((dtype for start, dtype in _WIDE_DTYPES.items() if module.startswith(start)), None)
