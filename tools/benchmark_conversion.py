"""How fast a model's conversion transposes a matrix, beside NumPy.

python -m tools.benchmark_conversion
"""

import time
from collections.abc import Callable
from statistics import median

import numpy as np

from loraga import tensor_file


def main() -> None:
    shape = (14336, 4096)  # This is an MLP matrix of Llama 3 8B.
    matrix = np.random.default_rng(0).integers(2**14, size=shape, dtype=np.uint16).view(tensor_file.BFLOAT16).T
    copies: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "NumPy's copy": np.ascontiguousarray,
        "The blocked copy": tensor_file.in_row_order,
    }
    seconds: dict[str, list[float]] = {name: [] for name in copies}
    for name in [*copies] * 5:
        start = time.perf_counter()
        copies[name](matrix)
        seconds[name].append(time.perf_counter() - start)
    for name, own in seconds.items():
        print(f"{name}: {matrix.nbytes / 1e6 / median(own):.0f} MB/s")


if __name__ == "__main__":
    main()
