"""Run a Python script, and the processes that it starts, under devicesafe."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from devicesafe import _config
from devicesafe._catalog import loader
from devicesafe._config import Config, sources
from devicesafe._errors import InputError

STARTUP = str(Path(__file__).parents[1] / "_launch" / "startup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "devicesafe run [options] (SCRIPT | -m MODULE | LAUNCHER) [ARGS ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT",
        help="a script, or a launcher on PATH such as torchrun or composer. All that follows is passed on to it",
    )
    sources.add_flags(parser, prefixes=("--", "--devicesafe-"))


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    command = _command(words, args.is_module)
    environment = dict(os.environ)
    if sources.is_switched_off():
        print("devicesafe: DEVICESAFE=0 is set, so the script runs unprotected.", file=sys.stderr)
    else:
        config = Config.from_args(args)
        loader.load(_config.catalog_paths(config))  # a broken rule file shows now, and once
        paths = [STARTUP, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment |= {**_config.as_variables(config), "DEVICESAFE": "1", "PYTHONPATH": os.pathsep.join(paths)}
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        if os.name == "posix":  # the script takes this process's place, so its signals and its status are its own
            # Python ignores SIGPIPE and SIGXFSZ, and ignored signals survive exec. Restore the defaults.
            for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored, signal.SIG_DFL)
            os.execve(command[0], command, environment)
        signal.signal(signal.SIGINT, lambda *_: None)  # the console sends Ctrl-C to the script too
        return subprocess.call(command, env=environment)
    except OSError as error:
        raise InputError(f"{command[0]}: cannot be started ({error.strerror}).") from None


def _command(words: list[str], is_module: bool) -> list[str]:
    if not words:
        raise InputError("run needs a script: devicesafe run [options] script.py [args]")
    if is_module or os.path.isfile(words[0]) or os.path.isfile(os.path.join(words[0], "__main__.py")):
        return [sys.executable, "-m" if is_module else "--", *words]
    if launcher := shutil.which(words[0]):
        return [launcher, *words[1:]]
    raise InputError(f"{words[0]}: no such script, and no such program on PATH.")
