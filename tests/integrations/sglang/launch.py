"""Starts an SGLang server without importing SGLang again in each of its processes.

SGLang spawns a new interpreter for each scheduler and for the detokenizer, and each spends about
15 seconds on imports. Here a server begins as a child of the fork server, which has made those
imports. Before it runs any of SGLang, it forks a spare for each interpreter that it will spawn.
A spare is therefore the server's own child and has none of its state, like a spawned process. It
gets its arguments by pickle, and SGLang's loader gives it the plug-ins.
"""

import atexit
import fcntl
import gc
import multiprocessing
import os
import runpy
import sys
import traceback
from multiprocessing import reduction, util

from tests.support.forks import preload

# akv's plug-in is left out, so that SGLang is the first to import it.
preload(
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.scheduler",
    "sglang.srt.disaggregation.nixl",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.models.registry",
    "transformers.models.llama.modeling_llama",
    __name__,
)

atexit.register(gc.unfreeze)  # or Triton prints a page about leaks at the end of each run

_ABOVE_ALL_DESCRIPTORS = 512


def launch(arguments, children, prepare=None):
    """As `python -m sglang.launch_server arguments`. All its processes inherit `prepare()`."""
    if prepare:
        prepare()
    spares = [_fork_spare() for _ in range(children)]

    def spawn(path, command, descriptors, real=util.spawnv_passfds):
        if not spares or "--multiprocessing-fork" not in command:
            return real(path, command, descriptors)
        pid, pipe = spares.pop(0)
        with pipe:
            pipe.send((command, descriptors, dict(os.environ)))
            for descriptor in descriptors:
                reduction.send_handle(pipe, descriptor, pid)
        return pid

    util.spawnv_passfds = spawn  # multiprocessing has no public way to replace this step alone
    sys.argv[1:] = arguments
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)


def _fork_spare():
    ours, theirs = multiprocessing.Pipe()
    if pid := os.fork():
        theirs.close()
        return pid, ours
    status = 1
    try:
        ours.close()
        _become_interpreter(theirs)
    except SystemExit as ended:
        status = int(bool(ended.code))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _become_interpreter(pipe):
    """Do what `python -c` would, with the descriptors under the numbers that the parent has."""
    with pipe:
        command, numbers, environment = pipe.recv()
        received = [_out_of_the_way(reduction.recv_handle(pipe)) for _ in numbers]
    for descriptor, number in zip(received, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    code, *sys.argv[1:] = command[command.index("-c") + 1 :]
    exec(code, {})


def _out_of_the_way(descriptor):
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD, _ABOVE_ALL_DESCRIPTORS)
    os.close(descriptor)
    return moved
