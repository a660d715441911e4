"""Try devicesafe on this machine's accelerator, and write one file to attach to an issue.

Each part has a time limit, and together they take under ten minutes. The file names the chip and the versions. Folders,
the user's name and the machine's name are taken out of it.
"""

import argparse
import contextlib
import getpass
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import devicesafe
from tests.support import devices
from tests.support.helpers import ROOT

MOST_LINES = 120  # of each part's output
DEVICES = ("cuda", "mps", "xla", "simulated-mps")


def parts(device, journal):
    """Map each part's title to its seconds, and its arguments to Python."""
    real = device.removeprefix("simulated-")
    simulate = ["--import", "tests.hardware.simulated"] if device != real else []
    twins = ["-m", "tests.twins", device, "--share", "0.0008" if device == "xla" else "0.004", "--journal", journal]
    tests = ["-m", "pytest", "-q", "-rfE", "--tb=line", "-p", "no:cacheprovider", "-W", "ignore", "-m", "hardware"]
    if device == "xla":  # which compiles each op of each test
        tests += ["-k", "MeanSquared or BinaryAcc or BinaryF1 or inputs_meet or healthy or MLP"]
    return {
        "Known faults": (60, ["-m", "devicesafe", "doctor", "--device", real, *simulate]),
        "Hardware tests": (190, [*tests, "--accelerator", device, "tests/core/test_hardware.py"]),
        "Twin suite of ops": (140, twins),
        "Twin suite of programs": (90, ["-m", "tests.programs.on_device", device, "--seconds", "50"]),
        "Cost": (100, ["-m", "benchmarks.device", device]),
    }


def run(arguments, seconds, variables):
    """Return the exit status, or None if time ran out, and the output."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command, streams = [sys.executable, "-u", *arguments], {"stdout": output, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, cwd=ROOT, env=variables, start_new_session=True, **streams)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # with its children
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return status, output.read()


def without_personal_details(text):
    folders = {str(ROOT): "<clone>", sys.prefix: "<venv>", sys.base_prefix: "<python>", str(Path.home()): "<home>"}
    folders[tempfile.gettempdir()] = "<tmp>"
    for folder in sorted(folders, key=len, reverse=True):
        if len(folder) > 1:
            text = text.replace(os.path.realpath(folder), folders[folder]).replace(folder, folders[folder])
    names = {platform.node(): "<host>", platform.node().partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name in filter(None, names):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", names[name], text, flags=re.IGNORECASE)
    return text


def shortened(output):
    lines = re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", output).replace("```", "'''").strip().splitlines()
    if len(lines) > MOST_LINES:
        lines[MOST_LINES // 4 : -MOST_LINES * 3 // 4] = [f"[{len(lines) - MOST_LINES} lines are left out]"]
    return "\n".join(line[:400] for line in lines)


def choose_device(parser):
    if torch.cuda.is_available():
        return "cuda"
    if not torch.backends.mps.is_available():
        parser.error("torch finds no CUDA or mps device here. To try the command all the same, name simulated-mps.")
    return "mps"


def main():
    parser = argparse.ArgumentParser("scripts/hardware", description=__doc__)
    parser.add_argument("device", nargs="?", choices=DEVICES, help="the default is this machine's CUDA or mps device")
    parser.add_argument("--out", type=Path, default=Path("devicesafe-hardware.md"), help="the file to write")
    args = parser.parse_args()
    device = args.device or choose_device(parser)
    variables = {**os.environ, **(devices.XLA_ENV if device == "xla" else {})}
    facts = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}, torch {torch.__version__}"
    rows, sections, have_passed = [], [], True
    try:
        file = args.out.open("w", encoding="utf-8")
    except OSError as error:
        parser.error(f"{args.out} cannot be written ({error.strerror}).")
    with file, tempfile.TemporaryDirectory() as journal:
        for title, (seconds, arguments) in parts(device, journal).items():
            print(f"{title} (at most {seconds} s)... ", end="", flush=True)
            started = time.monotonic()
            status, output = run(arguments, seconds, variables)
            if status is None and "--journal" in arguments:  # what has run so far still counts
                output += run([*arguments, "--counts"], 15, variables)[1]
            outcome = "ran out of time" if status is None else "passed" if status == 0 else f"failed ({status})"
            if title == "Known faults" and status == 1 and "Traceback" not in output:  # most machines have some
                outcome = "has findings"
            have_passed &= outcome in ("passed", "has findings")
            print(outcome)
            rows.append(f"| {title} | {outcome} | {time.monotonic() - started:.0f} s |")
            sections.append(f"## {title}\n\n```text\n{shortened(without_personal_details(output))}\n```\n")
        head = (
            f"# devicesafe {devicesafe.__version__} on {device}\n\n{facts}\n\n| Part | Outcome | Time |\n|---|---|---|"
        )
        file.write("\n".join([head, *rows, "", *sections]))
    print(f"Wrote {args.out}. Please read it, and attach it to an issue.")
    return 0 if have_passed else 1


if __name__ == "__main__":
    sys.exit(main())
