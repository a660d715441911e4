"""The private parts of Lightning's `self.log` that two checks need: its collections of results, and their items."""

from __future__ import annotations

from typing import Any

from devicesafe._core.patches import Patch

PATCH = Patch(
    what="The trainer's collections of logged results",
    when="a Lightning stage lasts, with the check `logged`, or with `ranks` on several",
    why="To see what `self.log` is given, and what it reduces",
)
UPDATE, READ = "update_metrics", "_get_cache"  # a collection's methods that take a logged value, and give a reduced one
NOT_AS_EXPECTED = "Logged values are NOT checked: this release of Lightning keeps them in another way."


def collections(trainer: Any) -> list[Any]:
    loops = (
        trainer.fit_loop.epoch_loop,
        trainer.fit_loop.epoch_loop.val_loop,
        trainer.validate_loop,
        trainer.test_loop,
    )
    return [loop._results for loop in loops]


def is_as_expected(trainer: Any) -> bool:
    try:
        return all(hasattr(each, name) for each in collections(trainer) for name in (UPDATE, READ, "valid_items"))
    except AttributeError:
        return False


def is_per_loader(item: Any) -> bool:
    return item.meta.add_dataloader_idx and item.meta.dataloader_idx is not None


def names_of(item: Any) -> tuple[str, ...]:
    """Return the keys under which the item's value for the epoch is in `callback_metrics`."""
    suffix = f"/dataloader_idx_{item.meta.dataloader_idx}" if is_per_loader(item) else ""
    return tuple(dict.fromkeys(name + suffix for name in (item.meta.name, item.meta.forked_name(on_step=False))))
