"""Runs a command, and writes its peak resident bytes to a file: `peak_memory.py FILE COMMAND...`.

On Linux, a process's recorded peak starts at that of the process which started it. A benchmark may hold more memory
than the command that it measures, so it starts the command through this small script.
"""

import resource
import subprocess
import sys

if __name__ == "__main__":
    status = subprocess.call(sys.argv[2:])
    with open(sys.argv[1], "w") as file:
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024, file=file)
    sys.exit(f"the command ended with status {status}" if status else 0)
