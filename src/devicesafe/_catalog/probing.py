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
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import torch

from devicesafe import _config
from devicesafe._catalog import host, probes
from devicesafe._errors import brief
from devicesafe._torch_state import default_dtype, kept_random_streams

START_SECONDS = 120.0  # for the child to import torch and reach the device
PROBE_SECONDS = 20.0
SLOW_PROBE_SECONDS = 300.0
_MARK = "devicesafe-probe "


@dataclasses.dataclass(frozen=True)
class Outcome:
    result: str  # clean, fired, skipped, crashed or hung
    detail: str = ""


T = TypeVar("T")
Progress = Callable[[str], None]
thread_preparations: list[Callable[[], object]] = []  # the simulated device adds its own
_known: dict[tuple[Path, str], Outcome] = {}


def outcomes(
    names: Iterable[str], device: torch.device, *, fresh: bool = False, progress: Progress | None = None
) -> dict[str, Outcome]:
    """The outcome of each named probe on `device`. With `fresh`, none is taken from the cache."""
    names = list(dict.fromkeys(names))
    if not names:
        return {}
    if host.current(device).simulated:  # faults planted in this process would not reach a child
        return {name: _run_here(name, device) for name in names}
    path = cache_path(device)
    if fresh or any((path, name) not in _known for name in names):
        cached = _read_cache(path)
        found = dict(_run_in_children([name for name in names if fresh or name not in cached], device, progress))
        # A probe that could not run, or died, may do better another day.
        lasting = {name: outcome for name, outcome in found.items() if outcome.result in ("clean", "fired")}
        if lasting:
            _write_cache(path, {**cached, **lasting})
        _known.update({(path, name): outcome for name, outcome in {**cached, **found}.items()})
    return {name: _known[path, name] for name in names}


def run(name: str, device: torch.device) -> Outcome:
    """Run one probe in this thread."""
    try:
        evidence = probes.get(name)(device)
    except Exception as error:
        return Outcome("skipped", str(error) if isinstance(error, probes.CannotRun) else brief(error))
    return Outcome("fired", evidence) if evidence else Outcome("clean")


def _run_here(name: str, device: torch.device) -> Outcome:
    return in_clean_thread(lambda: run(name, device), device) or Outcome("hung", f"no answer in {PROBE_SECONDS:.0f} s")


def in_clean_thread(work: Callable[[], T], device: torch.device) -> T | None:
    """`work()`, free of the caller's autocast and modes and of repairs, and with the random streams put back.

    None if it raises, or takes too long.
    """
    results: list[T] = []

    def target() -> None:
        torch.autograd.set_multithreading_enabled(False)  # the device's backward thread may be our caller
        for prepare in thread_preparations:
            prepare()
        with contextlib.suppress(Exception):
            results.append(work())

    thread = threading.Thread(target=target, name=probes.THREAD_NAME, daemon=True)
    with kept_random_streams(device), default_dtype(torch.float32):
        thread.start()
        thread.join(PROBE_SECONDS)
    return results[0] if results else None


def child_command(device: torch.device, names: list[str]) -> list[str]:
    start = "import sys; sys.path[:] = sys.argv[1].split('\\n'); from devicesafe._catalog.probing import serve; "
    return [sys.executable, "-c", start + "serve(*sys.argv[2:])", "\n".join(map(str, sys.path)), str(device), *names]


def serve(device: str, *names: str) -> None:
    """The child: say that the device works, then give one line for each probe."""
    torch.zeros(1, device=device)
    print(f"\n{_MARK}[]", flush=True)
    for name in names:
        print(f"\n{_MARK}{json.dumps(dataclasses.astuple(run(name, torch.device(device))))}", flush=True)
    os._exit(0)


def _run_in_children(
    names: list[str], device: torch.device, progress: Progress | None
) -> Iterator[tuple[str, Outcome]]:
    """One child runs them all; if a probe takes it down, the next child goes on with the rest."""
    while names:
        with _child(child_command(device, names)) as answer:
            started = answer(START_SECONDS)
            if isinstance(started, Outcome):
                yield from ((name, Outcome("skipped", f"no probe process started: {started.detail}")) for name in names)
                return
            while names:
                name = names.pop(0)
                if progress:
                    progress(name)
                reply = answer(SLOW_PROBE_SECONDS if name in probes.SLOW else PROBE_SECONDS)
                yield name, reply if isinstance(reply, Outcome) else Outcome(*reply)
                if isinstance(reply, Outcome):
                    break


@contextlib.contextmanager
def _child(command: list[str]) -> Iterator[Callable[[float], list[str] | Outcome]]:
    """Start a child, and yield a function that waits for its next line; that gives an Outcome if none comes."""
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
        failure = Outcome("crashed", brief(error))
        yield lambda seconds: failure
        return

    def listen() -> None:
        with process.stdout or contextlib.nullcontext(()) as stream:
            for line in stream:
                if line.startswith(_MARK):
                    lines.put(line.removeprefix(_MARK))
        lines.put(None)

    def answer(seconds: float) -> list[str] | Outcome:
        try:
            line = lines.get(timeout=seconds)
        except queue.Empty:
            return Outcome("hung", f"no answer in {seconds:.0f} s")
        return json.loads(line) if line else Outcome("crashed", f"the process ended with status {process.wait()}")

    threading.Thread(target=listen, daemon=True).start()
    try:
        yield answer
    finally:
        process.kill()
        process.wait()


def cache_path(device: torch.device) -> Path:
    return _config.cache_dir() / f"probes-{device.type}-{_fingerprint(device)}.json"


@functools.cache
def _fingerprint(device: torch.device) -> str:
    digest = hashlib.sha256(repr((host.current(device), torch.version.git_version)).encode())
    switches = ("PYTORCH_MPS_", "PYTORCH_ENABLE_MPS", "NVIDIA_TF32", "ONEDNN_", "DNNL_", "ATEN_CPU")
    digest.update(repr(sorted(item for item in os.environ.items() if item[0].startswith(switches))).encode())
    for source in sorted(Path(probes.__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _checksum(body: object) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _read_cache(path: Path) -> dict[str, Outcome]:
    """The cached outcomes; none if the file is missing or damaged, so that it is rebuilt."""
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
        if document["checksum"] != _checksum(document["probes"]):
            return {}
        return {name: Outcome(*fields) for name, fields in document["probes"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}


def _write_cache(path: Path, found: dict[str, Outcome]) -> None:
    body = {name: dataclasses.astuple(outcome) for name, outcome in found.items()}
    with contextlib.suppress(OSError):  # without a cache the probes simply run again next time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False, encoding="utf-8") as file:
            json.dump({"checksum": _checksum(body), "probes": body}, file)
        os.replace(file.name, path)
