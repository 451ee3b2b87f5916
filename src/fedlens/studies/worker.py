"""A process that runs the tasks on its standard input, one to a line, and answers each."""

import json
import os
import queue
import sys
import threading


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A user's print must not pass for an answer.
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            lines.put(line)
        os._exit(0)  # The study has ended or was killed. Our run has a checkpoint.

    threading.Thread(target=listen, daemon=True).start()

    from fedlens.errors import StorageError
    from fedlens.studies.study_run import run_from_json

    while True:
        try:
            run_from_json(lines.get())
            print(json.dumps(None), file=answers)
        except StorageError as error:
            print(json.dumps(str(error)), file=answers)


if __name__ == "__main__":
    main()
