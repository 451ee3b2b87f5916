"""Imports fedlens once, and forks for each call that a line of its input asks for."""

import json
import os
import signal
import sys
import traceback
from itertools import count

from sqlalchemy import Engine, event

import fedlens
import fedlens.federation.private_site

FUNCTIONS = {"train": fedlens.train, "ablate": fedlens.ablate}


def die_at_write(last):
    """Kill this process just before its `last` renaming of a file or commit to the database."""
    writes = count(1)

    def write(*_):
        if next(writes) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(lambda name, _: name == "os.rename" and write())
    event.listen(Engine, "commit", write)


for line in sys.stdin:
    function, argument, last_write = json.loads(line)
    if function == "wait":
        print(os.waitstatus_to_exitcode(os.waitpid(argument, 0)[1]), flush=True)
    elif pid := os.fork():
        print(pid, flush=True)
    else:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        die_at_write(last_write)
        try:
            FUNCTIONS[function](fedlens.load_params(argument))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
