"""`devicesafe run` puts this folder on PYTHONPATH, so that every Python process of the run starts here.

It imports nothing heavy: a script may set variables before it imports torch, and many children never import it.
"""

from __future__ import annotations

import atexit
import importlib
import os
import sys

# Protection starts when the outermost import of one of these has ended, so that none of them is half made.
WATCHED: tuple[str, ...] = (
    "torch",
    "torchmetrics",
    "composer",
    "torch_xla",
    "devicesafe",
    "torcheval.metrics",
    "ignite.metrics",
    "transformers.trainer",
)
IS_SIMULATED = "_DEVICESAFE_SIMULATION" in os.environ
if IS_SIMULATED:
    WATCHED += ("lightning.fabric.accelerators.mps", "lightning_fabric.accelerators.mps")


def is_watched(name: str) -> bool:
    may_import_dynamo = name.startswith("torch.") and "torch._dynamo" not in sys.modules
    return name in WATCHED or name.startswith("devicesafe.") or may_import_dynamo


class AfterImport:
    """A finder that finds nothing itself, and learns when a watched module has been run."""

    def __init__(self) -> None:
        self.depth = 0
        self.is_on = True

    def find_spec(self, name: str, path: list[str] | None = None, target: object = None) -> object:
        if not self.is_on or self.depth > 0 or not is_watched(name):
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        loader = spec.loader if spec else None
        if loader is None or "exec_module" in vars(loader):
            return spec
        stock = loader.exec_module

        def exec_module(module: object) -> None:
            vars(loader).pop("exec_module", None)
            self.depth += 1
            try:
                stock(module)  # type: ignore[arg-type]
                if self.depth == 1 and "torch" in sys.modules:
                    self.protect()
            finally:
                self.depth -= 1

        vars(loader)["exec_module"] = exec_module
        return spec

    def protect(self) -> None:
        try:
            process = importlib.import_module("devicesafe._tools.launch.process")
        except (ImportError, SyntaxError) as error:  # the child is another Python
            self.is_on = False
            print(f"devicesafe: {sys.executable} is NOT protected: {error}", file=sys.stderr)
        else:
            if IS_SIMULATED:
                importlib.import_module("devicesafe.testing._launched").cover_imports()
            process.protect()


def see_to_a_summary() -> None:
    """Be the first process, as `first_process.py` describes. This exit handler runs after all others."""
    folder = os.environ.get("TMPDIR") or "/tmp"
    path = os.environ["_DEVICESAFE_SUMMARY"] = os.path.join(folder, f"devicesafe-{os.urandom(8).hex()}")
    first = os.getpid()

    def finish() -> None:
        if os.getpid() != first:
            return
        if os.path.exists(path):
            os.remove(path)
        elif "torch" not in sys.modules and sys.stderr is not None and not sys.stderr.closed:
            print("devicesafe: NOT COVERED. The script never imported torch, so nothing was checked.", file=sys.stderr)

    atexit.register(finish)


def start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if os.environ.get("DEVICESAFE", "").strip().lower() not in ("0", "false", "no", "off"):
        sys.meta_path.insert(0, AfterImport())  # type: ignore[arg-type]
        if os.environ.get("_DEVICESAFE_FIRST_PID") == str(os.getpid()):
            see_to_a_summary()
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # the environment's own, which this file hides
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    start()
