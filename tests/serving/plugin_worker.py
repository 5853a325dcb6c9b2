"""Runs in vLLM's environment. It imports vLLM once, then does each request in a fork, where no other can see it.

Usage: FILE_DESCRIPTOR MODULE..., the modules being those whose functions may be asked for.
"""

import gc
import importlib
import os
import sys
import traceback
from multiprocessing.connection import Connection


def answer(connection, module, function, arguments, environment):
    os.environ.update(environment)
    try:
        reply = True, getattr(sys.modules[module], function)(**arguments)
    except BaseException as error:
        traceback.print_exc()
        reply = False, f"{type(error).__name__}: {error}"
    sys.stdout.flush()
    sys.stderr.flush()
    connection.send(reply)


def main(descriptor, *modules):
    connection = Connection(int(descriptor))
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # vLLM collects garbage several times a load
    while True:
        try:
            request = connection.recv()
        except EOFError:
            os._exit(0)
        if (child := os.fork()) == 0:
            answer(connection, *request)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            connection.send((False, f"the process ended with status {status}"))


if __name__ == "__main__":
    main(*sys.argv[1:])
