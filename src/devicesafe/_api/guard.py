"""`guard()`: known faults are repaired in any training loop."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from devicesafe import _config
from devicesafe._config import Config, Options
from devicesafe._events import log_file
from devicesafe._placement import available_device_types

if TYPE_CHECKING:
    from typing_extensions import Unpack


@contextlib.contextmanager
def guard(config: Config | None = None, **options: Unpack[Options]) -> Iterator[None]:
    """Repair the forward, backward and optimizer ops that the catalogue, or your rule files, list as wrong here.

    >>> import torch
    >>> scores, target = torch.randn(4, 5, 160, 160).log_softmax(1), torch.zeros(4, 160, 160, dtype=torch.int64)
    >>> with guard():
    ...     loss = torch.nn.functional.nll_loss(scores, target)

    It holds for every thread of the process, and costs only the ops that rules name. `on_fault` chooses between
    repairing, warning and raising. It looks for no unlisted fault: `audit()` and the callbacks do.
    """
    if _config.switch() is False:
        yield
        return
    from devicesafe._context import Scope
    from devicesafe._repair.repairer import Repairer

    try:
        with Repairer(Scope(_config.resolve(config, options)), available_device_types()):
            yield
    finally:
        log_file.flush_all()
