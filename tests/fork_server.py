"""Imports fedlens once, and forks for each call that a line of its input asks for."""

import json
import os
import sys
import traceback

import fedlens
import fedlens.federation.private_site

FUNCTIONS = {"train": fedlens.train, "ablate": fedlens.ablate}

for line in sys.stdin:
    function, argument = json.loads(line)
    if function == "wait":
        print(os.waitstatus_to_exitcode(os.waitpid(argument, 0)[1]), flush=True)
    elif pid := os.fork():
        print(pid, flush=True)
    else:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        try:
            FUNCTIONS[function](fedlens.load_params(argument))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
