"""A simulated accelerator, which Paddle's CPU wheel loads as the custom device `sim`.

| File | Job |
| --- | --- |
| `device.cc`, `collectives.cc`, `half_kernels.cc` | the plugin |
| `fused_kernels.py` | stand-ins for the fused kernels that only CUDA builds have |
| `meter.py` | counts operators, host transfers and collectives |
| `startup/`, `paddle_gaps.py` | mend Paddle, never loraga, in each process that imports it |

It runs no CUDA or NCCL code, and says nothing about speed.
"""

import hashlib
import subprocess
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


def build(name, sources, libraries=()):
    """A library in a folder of its own. It is compiled against the wheel's headers whenever its source has changed."""
    paddle = Path(find_spec("paddle").origin).parent
    source = b"".join(path.read_bytes() for path in sorted([*sources, *HERE.glob("*.h")]))
    key = hashlib.sha256(source + f"{paddle} {version('paddlepaddle')}".encode()).hexdigest()[:16]
    library = ROOT / "build" / "simulator" / key / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.parent.with_suffix(".lock")):
        if not library.exists():
            draft = library.parent.with_suffix(".draft")
            command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-DPADDLE_WITH_CUSTOM_DEVICE", "-o", draft]
            command += ["-isystem", paddle / "include", "-isystem", paddle / "include" / "third_party"]
            command += [*sources, f"-L{paddle}/libs", f"-Wl,-rpath,{paddle}/libs", *libraries]
            subprocess.run(command, check=True, timeout=600)
            draft.rename(library)
    return library


def environment(scratch):
    """The variables with which a process and its children have the device."""
    plugin = build("libsim.so", list(HERE.glob("*.cc")), ["-lphi_core", "-lcommon"])
    return {
        "CUSTOM_DEVICE_ROOT": str(plugin.parent),
        "SIMULATOR_LOADS_FIRST": str(build("libfirst.so", [HERE / "startup" / "no_callback_threads.cc"])),
        "PYTHONPATH": f"{HERE / 'startup'}:{ROOT}",
        "SIMULATOR_MESSAGES": str(scratch),
        "FLAGS_use_stride_kernel": "0",  # Views of a tensor need kernels of the device's own.
        "GLOG_minloglevel": "1",
    }
