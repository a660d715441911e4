"""Running programs, each in forks of this process: python -m tests.programs.worker FOLDER SIDE SEED...

A side is `stock`, `callback` or `launched`. For the last, `devicesafe run` starts this module.
"""

import atexit
import contextlib
import datetime
import gc
import importlib
import io
import logging
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import devicesafe
from tests.programs import hosts
from tests.programs.program import HEALTHY, generate
from tests.support.helpers import free_port
from tests.support.swallowed import swallowed_errors

SECONDS = 240  # after which a program is taken to hang


def outcome_file(folder, side, seed, rank):
    return Path(folder, f"{seed}.{side}.{rank}.pt")


def run_rank(program, side, rank, port):
    if program.ranks > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", NODE_RANK="0")
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(program.ranks)))
        os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=SECONDS / 2))
    torch.manual_seed(program.seed)
    work = getattr(hosts, program.host)(program, side == "callback")
    if program.ranks > 1:
        dist.barrier()
    return {
        "weights": [parameter.detach().cpu() for parameter in work.net.parameters()],
        "random_state": torch.get_rng_state(),
        "default_dtype": torch.get_default_dtype(),
        "calls": work.calls,
        "numbers": work.numbers,
        "graphs": work.graphs,
    }


def run_in_fork(folder, program, side, rank, port):
    if child := os.fork():
        return child
    try:
        path = outcome_file(folder, side, program.seed, rank)
        signal.alarm(SECONDS)
        with path.with_suffix(".txt").open("w") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        with swallowed_errors() as swallowed:
            try:
                outcome = run_rank(program, side, rank, port)
            except Exception:
                outcome = {"error": traceback.format_exc()}
        if swallowed:
            outcome["error"] = "".join(traceback.format_exception(swallowed[0]))
        events = [] if side == "stock" else devicesafe.events()
        outcome["events"] = [(event.code, event.subject, event.is_warning) for event in events]
        torch.save(outcome, path)
        if side == "launched" and "error" not in outcome:
            atexit._run_exitfuncs()  # a script's summary is printed there
        sys.stderr.flush()
    finally:
        os._exit(0)


def warm_up(programs, side):
    """Spare each fork the imports, and the tables that a first compilation or a first callback builds."""
    modules = {"torch._dynamo", "torch._functorch.aot_autograd", *(program.host for program in programs)} - {"script"}
    modules |= {f"{program.kind}.metrics" for program in programs if program.kind in ("torcheval", "ignite")}
    if "transformers" in modules:
        modules.add("transformers.trainer")
    if side != "stock":
        modules |= {f"devicesafe.{name}" for name in modules & {"lightning", "composer", "transformers"}}
    for module in sorted(modules):
        importlib.import_module(module)
    if any(program.context == "compile" for program in programs):
        torch.compile(torch.nn.Linear(1, 1), backend=lambda graph, inputs: graph)(torch.ones(1))
        torch.compiler.reset()
    with contextlib.redirect_stderr(io.StringIO()):
        hosts.lightning(HEALTHY, side == "callback")
    gc.freeze()


def main(folder, side, *seeds):
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.set_num_threads(1)
    programs = [generate(int(seed)) for seed in seeds]
    warm_up(programs, side)
    for program in programs:
        port = free_port()
        children = [run_in_fork(folder, program, side, rank, port) for rank in range(program.ranks)]
        for child in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # with no summary of the warm-up
