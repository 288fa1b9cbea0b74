"""Runs many ``devicehub`` commands for the price of one import of torch's databases.

As a program it reads a command's arguments from each line of its input, as JSON, runs the command
in a fork of itself, and answers with the status and the output.
"""

import json
import os
import subprocess
import sys
import tempfile
import traceback


class Commands:
    def __init__(self, environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.server = subprocess.Popen([sys.executable, __file__], env=environment, **pipes)

    def run(self, *arguments):
        """The status, and stdout and stderr together."""
        print(json.dumps(list(map(str, arguments))), file=self.server.stdin, flush=True)
        return json.loads(self.server.stdout.readline())

    def close(self):
        self.server.communicate()


def run_in_fork(arguments, output):
    from devicehub import cli

    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 70
    try:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
        status = cli.main(arguments)
    except SystemExit as request:
        status = request.code
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def main():
    import torch

    torch.set_num_threads(1)
    import devicehub.suite.samples.databases  # noqa: F401

    for line in sys.stdin:
        with tempfile.TemporaryFile("w+") as output:
            status = run_in_fork(json.loads(line), output)
            output.seek(0)
            print(json.dumps([status, output.read()]), flush=True)


if __name__ == "__main__":
    main()
