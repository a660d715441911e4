"""Working out which items a loader's distributed sampler repeats."""

from __future__ import annotations

from torch.utils.data import BatchSampler, DistributedSampler

from devicesafe._metrics import row_order
from devicesafe._metrics.padding import Repeats

_PLAIN_SAMPLERS = ("torch.utils.data.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


def of_loader(loader: object, is_alone: bool = True) -> Repeats | None:
    """Return None if the loader repeats nothing. `is_alone` is False where its batches are mixed with another's."""
    batcher = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batcher is None else batcher, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last:
        return None
    items = len(sampler.dataset)  # type: ignore[arg-type]
    count, per_rank = sampler.total_size - items, sampler.num_samples
    # A sampler with a length of its own, such as one that is made to repeat nothing, is taken at its word.
    if count <= 0 or len(sampler) != per_rank or not type(sampler).__len__.__module__.startswith("torch."):
        return None
    is_plain = is_alone and type(sampler).__iter__.__module__.startswith(_PLAIN_SAMPLERS)
    is_on_this_rank = sampler.rank + (per_rank - 1) * sampler.num_replicas >= items
    if not is_plain or not isinstance(batcher, BatchSampler) or type(batcher).__iter__ is not BatchSampler.__iter__:
        return Repeats(count, items, is_on_this_rank, len(loader), None, None)  # type: ignore[arg-type]
    size = batcher.batch_size
    if batcher.drop_last and per_rank % size:
        return None
    may_reorder = row_order.may_reorder(getattr(loader, "collate_fn", None))
    return Repeats(count, items, is_on_this_rank, len(batcher), size, per_rank % size or size, may_reorder)
