"""The process plants by name."""

from pdeguard.errors import unknown
from pdeguard.problems.process import development, held_back
from pdeguard.problems.process.process import Process

DEVELOPMENT = {process.name: process for process in development.PROCESSES}
HELD_BACK = {process.name: process for process in held_back.PROCESSES}


def process_named(name: str) -> Process:
    processes = DEVELOPMENT | HELD_BACK
    if name not in processes:
        raise unknown("plant", name, processes)
    return processes[name]
