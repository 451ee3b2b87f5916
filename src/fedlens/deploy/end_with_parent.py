"""Runs a command until our standard input ends, which it does however our parent dies."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

import psutil

_GRACE = 5


def main() -> None:
    child, ended = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: ended.set())

    def end_after(wait: Callable[[], object]) -> None:
        wait()
        ended.set()

    for wait in (child.wait, lambda: os.read(0, 1)):
        threading.Thread(target=end_after, args=[wait], daemon=True).start()
    ended.wait()
    # Some leave our process group, and others have lost their parent. Each way finds one kind.
    family = set(psutil.Process().children(recursive=True))
    for process in psutil.process_iter() if hasattr(os, "getsid") else ():
        with contextlib.suppress(OSError):
            if process.pid != os.getpid() and os.getsid(process.pid) == os.getpid():
                family.add(process)
    for ending in (psutil.Process.terminate, psutil.Process.kill):
        for process in family:
            with contextlib.suppress(psutil.Error):
                ending(process)
        family = set(psutil.wait_procs(list(family), _GRACE)[1])
    os._exit(child.returncode or 0)


if __name__ == "__main__":
    main()
