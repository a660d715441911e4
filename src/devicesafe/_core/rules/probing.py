"""Running probes: in a child process, since some corrupt memory, with the results cached by host and versions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

import torch

from devicesafe._core.compat import devices
from devicesafe._core.configuration import sources
from devicesafe._core.dispatch import threads
from devicesafe._core.errors import log_swallowed
from devicesafe._core.rules import host, probes
from devicesafe._core.terminal import announce
from devicesafe._core.text import brief, first_few

START_SECONDS = 600.0  # for the child to import torch and reach the device
USUAL_START_SECONDS = 5.0  # a machine on which that takes longer gets as much longer for each probe
PROBE_SECONDS = 120.0
SLOW_PROBE_SECONDS = 600.0
_MARK = "devicesafe-probe "

OnProbe = Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class ProbeResult:
    result: Literal["clean", "fired", "skipped", "crashed", "hung"]
    detail: str = ""

    @property
    def is_conclusive(self) -> bool:
        return self.result in ("clean", "fired")


_known: dict[tuple[Path, str], ProbeResult] = {}


def results(
    names: Iterable[str], device: torch.device, *, fresh: bool = False, progress: OnProbe | None = None
) -> dict[str, ProbeResult]:
    """Return the result of each named probe on `device`. With `fresh`, none is taken from the cache."""
    names = list(dict.fromkeys(names))
    if not devices.is_reachable_from_a_child(device.type):
        return {name: _run_here(name, device) for name in names}
    path = cache_path(device)
    if fresh or any((path, name) not in _known for name in names):
        with _cache_lock(path):
            cached = _read_cache(path)
            due = [name for name in names if fresh or name not in cached]
            if due and not fresh:
                announce(f"probing {device.type} for a known fault ({first_few(due, 3)}), once for this machine")
            found = dict(_run_in_children(due, device, progress))
            # A probe that could not run, or died, may do better another day.
            if conclusive := {name: each for name, each in found.items() if each.is_conclusive}:
                _write_cache(path, cached | conclusive)
        _known.update({(path, name): each for name, each in (cached | found).items()})
    return {name: _known[path, name] for name in names}


def run(name: str, device: torch.device) -> ProbeResult:
    """Run one probe in this thread."""
    try:
        evidence = probes.get(name)(device)
    except probes.CannotRun as error:
        return ProbeResult("skipped", str(error))
    except Exception as error:
        if not isinstance(error, (RuntimeError, ImportError)):  # else this device or release lacks what it needs
            log_swallowed(error)
        return ProbeResult("skipped", brief(error))
    return ProbeResult("fired", evidence) if evidence else ProbeResult("clean")


def _run_here(name: str, device: torch.device) -> ProbeResult:
    found = threads.run(lambda: run(name, device), device, PROBE_SECONDS)
    return found or ProbeResult("hung", f"no answer in {PROBE_SECONDS:.0f} s")


# ---- the child process ---------------------------------------------------------------------------------------------


def child_command(device: torch.device, names: list[str]) -> list[str]:
    return serving_command(__name__, device, [str(device), *names])


def serving_command(module: str, device: torch.device, arguments: list[str]) -> list[str]:
    """Return the command for a process that starts the device, and calls that module's `serve(*arguments)`."""
    statements = [
        "import sys",
        "sys.path[:] = sys.argv[1].split('\\n')",
        *(f"import {name}" for name in devices.imported_back_ends),
        devices.start_code(device.type) or "pass",
        f"from {module} import serve",
        "serve(*sys.argv[2:])",
    ]
    return [sys.executable, "-c", "; ".join(statements), "\n".join(map(str, sys.path)), *arguments]


def answer(result: ProbeResult) -> None:
    """Give the parent one answer."""
    print(f"\n{_MARK}{json.dumps(dataclasses.astuple(result))}", flush=True)


def serve(device: str, *names: str) -> None:
    """Be the child: say that the device works, give one line for each probe, and exit."""
    torch.zeros(1, device=device).cpu()
    answer(ProbeResult("clean"))
    for name in names:
        answer(run(name, torch.device(device)))
    os._exit(0)


def _run_in_children(
    names: list[str], device: torch.device, progress: OnProbe | None
) -> Iterator[tuple[str, ProbeResult]]:
    """Run the probes in one child. If one of them takes it down, the next child goes on with the rest."""
    while names:
        launched = time.monotonic()
        with child(child_command(device, names)) as next_answer:
            started = next_answer(START_SECONDS)
            if not started.is_conclusive:
                for name in names:
                    yield name, ProbeResult("skipped", f"no probe process started: {started.detail}")
                return
            slowness = max(1.0, (time.monotonic() - launched) / USUAL_START_SECONDS)
            while names:
                name = names.pop(0)
                if progress is not None:
                    progress(name)
                result = next_answer(slowness * (SLOW_PROBE_SECONDS if name in probes.SLOW else PROBE_SECONDS))
                yield name, result
                if result.result in ("crashed", "hung"):
                    break


@contextlib.contextmanager
def child(command: list[str]) -> Iterator[Callable[[float], ProbeResult]]:
    """Start a child, and yield a function that waits up to so many seconds for its next answer."""
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    try:
        process = subprocess.Popen(
            command,
            env={**os.environ, "DEVICESAFE": "0"},  # under `devicesafe run`, a repair would hide the fault
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            errors="replace",
        )
    except OSError as error:
        failure = ProbeResult("crashed", brief(error))
        yield lambda seconds: failure
        return

    def listen() -> None:
        assert process.stdout is not None
        with process.stdout as stream:
            for line in stream:
                if line.startswith(_MARK):
                    lines.put(line.removeprefix(_MARK))
        lines.put(None)

    def next_answer(seconds: float) -> ProbeResult:
        try:
            line = lines.get(timeout=seconds)
        except queue.Empty:
            return ProbeResult("hung", f"no answer in {seconds:.0f} s")
        if line is None:
            return ProbeResult("crashed", f"the process ended with status {process.wait()}")
        return ProbeResult(*json.loads(line))

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    try:
        yield next_answer
    finally:
        process.kill()
        process.wait()
        listener.join(timeout=1)


# ---- the cache -----------------------------------------------------------------------------------------------------


def cache_path(device: torch.device) -> Path:
    return sources.cache_dir() / f"probes-{device.type}-{_fingerprint(device, tuple(devices.imported_back_ends))}.json"


@functools.cache
def _fingerprint(device: torch.device, imports: tuple[str, ...]) -> str:
    digest = hashlib.sha256(repr((host.current(device), torch.version.git_version, *imports)).encode())
    switches = ("PYTORCH_MPS_", "PYTORCH_ENABLE_MPS", "NVIDIA_TF32", "ONEDNN_", "DNNL_", "ATEN_CPU", "PJRT_", "XLA_")
    digest.update(repr(sorted(item for item in os.environ.items() if item[0].startswith(switches))).encode())
    for source in sorted(Path(probes.__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


@contextlib.contextmanager
def _cache_lock(path: Path) -> Iterator[None]:
    """Let one rank probe while the others wait for its results. Without a cache, each probes for itself."""
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=PROBE_SECONDS))
        yield


def _read_cache(path: Path) -> dict[str, ProbeResult]:
    """Return the cached results, or none if the file is missing or damaged, so that it is rebuilt."""
    try:
        cached = {name: ProbeResult(*fields) for name, fields in json.loads(path.read_bytes())["probes"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}
    return {name: each for name, each in cached.items() if _is_well_formed(each)}


def _is_well_formed(cached: ProbeResult) -> bool:
    """Return whether a probe can give this result: one that fires says what it saw, and a clean one says nothing."""
    return cached == ProbeResult("clean") or (cached.result == "fired" and bool(cached.detail))


def _write_cache(path: Path, found: dict[str, ProbeResult]) -> None:
    partial = path.with_suffix(f".{os.getpid()}")
    with contextlib.suppress(OSError):  # without a cache the probes simply run again next time
        partial.write_text(json.dumps({"probes": {name: dataclasses.astuple(each) for name, each in found.items()}}))
        partial.replace(path)
