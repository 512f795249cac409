"""Measures the memory that an engine's processes hold."""

import csv
import subprocess
from collections.abc import Iterable
from contextlib import suppress

import psutil

from modelyard.domain.engines.sizing import MIB


def main_memory_of(processes: Iterable[psutil.Process]) -> int:
    """What would be freed if they ended, which leaves out the libraries that they share with other processes."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().uss
    return total


def gpu_memory_of(processes: Iterable[psutil.Process]) -> int | None:
    """None if the driver lists none of them. Inside a container, it gives the host's process ids."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_gpu_memory", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=20, check=False)
    pids = {str(process.pid) for process in processes}
    rows = csv.reader(answer.stdout.splitlines(), skipinitialspace=True)
    return sum(int(row[-1]) * MIB for row in rows if row and row[0] in pids and row[-1].isdigit()) or None
