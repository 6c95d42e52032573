"""A process of our own, the command's or a worker's, starts and ends quickly."""

import atexit
import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module

import psutil


def import_for_good(module: str) -> None:
    """Import PyTorch's million objects where the collector does not walk them, now or at exit. That saves a second."""
    if "torch" in sys.modules:  # The process is someone else's.
        return
    gc.disable()
    try:
        import_module(module)
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(gc.freeze)


def begin_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends its workers.
    die_with(parent)
    import_for_good("backthrough.compare")


def die_with(parent: int) -> None:
    """End this worker if the comparison is killed, as nobody is left to store its fits."""

    def watch() -> None:
        # `os.getppid()` would not do: on Windows it goes on naming a parent that has died.
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
