"""Stores runs whose configs give no rate as a number, so that they depend on the release's defaults.

    python tests/released/make_unset.py FOLDER NAME...    # with the release's own code on PYTHONPATH

In `1-unset/`, commit 4870d7a wrote `first`, and commit ca8d33a the others. Never write them again.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support import tiny
from tests.support.commands import GRPO, SFT, run

SETTINGS = tiny.settings("models/llama", "data", "") | {"lora_rank": 2, "save_steps": 2, "target_modules": ["q_proj"]}
del SETTINGS["learning_rate"], SETTINGS["keep_other_text"]
RUNS = {
    "first": (SFT, {}),
    "auto": (SFT, {"learning_rate": "auto", "lora_init": "lora_one"}),
    "default": (SFT, {}),
    "whitened": (SFT, {"lora_init": "whitened"}),
    "grpo": (GRPO, tiny.ROLLOUTS | {"loraga_init_samples": 32}),
}


def main(folder, names):
    scratch = shutil.copytree(Path(__file__).with_name("1"), Path(tempfile.mkdtemp(), "1"))
    os.chdir(scratch)
    for name in names:
        module, keys = RUNS[name]
        output = run(module, SETTINGS | keys, output_dir=name)
        unwanted = shutil.ignore_patterns("checkpoint-4", "*.html", "*.png", ".lock")
        for path in shutil.copytree(output, folder / name, ignore=unwanted).rglob("*.json"):
            path.write_text(path.read_text().replace(f"{scratch}/", ""))  # A record has its base's absolute path.


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
