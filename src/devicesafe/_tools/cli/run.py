"""Run a Python script, and the processes that it starts, under devicesafe.

This module imports no torch, which the script would have to import again.
"""

from __future__ import annotations

import argparse
import importlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from devicesafe._core import configuration, first_process
from devicesafe._core.configuration import Config, sources
from devicesafe._core.errors import InputError

STARTUP = str(Path(__file__).parents[1] / "launch" / "startup")
_FOR_PYTHON = (".py", ".pyw", ".pyc", ".pyz", ".zip")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "devicesafe run [options] (SCRIPT | -m MODULE | PROGRAM) [ARGS ...]"
    parser.epilog = (
        "PROGRAM is a launcher such as torchrun or composer, or an interpreter. Python's own flags, such as -u and -c, "
        "may follow the options. All that comes after them is passed on untouched."
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "--simulate-mps",
        action="store_true",
        help="on Linux, give the script a simulated Mac; list what that refuses, and exit with 1 if there is any",
    )
    sources.add_flags(parser, prefixes=("--", "--devicesafe-"))


def split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Separate our options from the script's words. argparse would take those for abbreviations of ours."""
    end = 0
    while end < len(arguments) and (word := arguments[end]) != "--":
        if word in ("-m", "-h", "--help", "--simulate-mps") or (word.startswith("--") and "=" in word):
            end += 1
        elif word.startswith("--"):
            end += 2
        else:
            break
    return arguments[:end], arguments[end:]


def run(args: argparse.Namespace) -> int:
    command = _command(args.words, args.is_module)
    environment = dict(os.environ)
    if sources.is_switched_off() and args.simulate_mps:
        raise InputError("--simulate-mps cannot work while DEVICESAFE=0 is set.")
    if sources.is_switched_off():
        print("devicesafe: DEVICESAFE=0 is set, so the script runs unprotected.", file=sys.stderr)
    else:
        config = Config.from_args(args)
        if config.catalog:  # a broken rule file shows now, and once; that takes torch
            importlib.import_module("devicesafe._core.rules.loader").load(configuration.catalog_paths(config))
        paths = [STARTUP, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment |= {**configuration.as_variables(config), "DEVICESAFE": "1", "PYTHONPATH": os.pathsep.join(paths)}
        environment[first_process.PID_VARIABLE] = str(os.getpid())
        if flag := _flag_that_hides_us(command):
            print(f"devicesafe: Python's {flag} keeps devicesafe out, so the script is NOT protected.", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        if args.simulate_mps:
            return _simulate(command, environment)
        if os.name == "posix":  # the script takes this process's place, so its signals and its status are its own
            # Python ignores SIGPIPE and SIGXFSZ, and ignored signals survive exec. Restore the defaults.
            for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored, signal.SIG_DFL)
            os.execve(command[0], command, environment)
        signal.signal(signal.SIGINT, lambda *_: None)  # the console sends Ctrl-C to the script too
        return subprocess.call(command, env=environment)
    except OSError as error:
        raise InputError(f"{command[0]}: cannot be started ({error.strerror}).") from None


def _simulate(command: list[str], environment: dict[str, str]) -> int:
    """Stay as the script's parent, to gather what all of its processes have met."""
    from devicesafe._tools.launch import simulation

    importlib.import_module("devicesafe.testing._install").build()  # once, and so that its errors show now
    with tempfile.TemporaryDirectory(prefix="devicesafe-") as folder:
        script = subprocess.Popen(command, env={**environment, simulation.VARIABLE: folder})
        signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends Ctrl-C to the script too
        signal.signal(signal.SIGTERM, lambda *_: script.terminate())
        status = script.wait()
        return simulation.conclude(Path(folder), status if status >= 0 else 128 - status)


def _command(words: list[str], is_module: bool) -> list[str]:
    dashes, words = (["--"], words[1:]) if words[:1] == ["--"] else ([], words)
    if not words:
        raise InputError("run needs a script: devicesafe run [options] script.py [args]")
    first = words[0]
    if is_module:
        return [sys.executable, "-m", *words]
    if first.startswith("-"):  # a flag of Python's, or after the dashes a script with such a name
        return [sys.executable, *(dashes if os.path.exists(first) else []), *words]
    if _is_program(first):
        return [os.path.abspath(first), *words[1:]]
    if (os.path.exists(first) and not os.path.isdir(first)) or os.path.isfile(os.path.join(first, "__main__.py")):
        return [sys.executable, *words]
    if launcher := shutil.which(first):
        return [launcher, *words[1:]]
    raise InputError(f"{first}: no such script, and no such program on PATH.")


def _is_program(path: str) -> bool:
    """Tell an interpreter, a shell script or an environment's launcher from a file for this Python to run."""
    if path.lower().endswith(_FOR_PYTHON) or not (os.path.isfile(path) and os.access(path, os.X_OK)):
        return False
    if not os.access(path, os.R_OK):
        return True
    with open(path, "rb") as file:
        start = file.read(256)
    if start.startswith(b"#!"):
        return re.match(rb"#!\s*\S*/env\s+python", start) is None
    return b"\0" in start


def _flag_that_hides_us(command: list[str]) -> str | None:
    """Return the flag, if any, under which an interpreter does not run our `sitecustomize`."""
    if command[0] != sys.executable and not os.path.basename(command[0]).startswith("python"):
        return None
    words = iter(command[1:])
    for word in words:
        flags = re.match(r"-([^-cmWX]*)([cmWX]?)(.*)", word)  # the last four take a value, in this word or the next
        if flags is None:
            break
        if found := re.search("[EIS]", flags[1]):
            return f"-{found[0]}"
        if flags[2] in ("c", "m") or word in ("-", "--"):
            break
        if flags[2] and not flags[3]:
            next(words, None)
    return None
