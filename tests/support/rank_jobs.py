"""A rank that runs several commands in turn, and notes what it held at the end of each training run."""

import hashlib
import json
import sys
from importlib import import_module
from pathlib import Path

from trainer.base import AdapterTrainer

fit = AdapterTrainer.fit


def fit_and_note(self, *args):
    fit(self, *args)
    state = self.run.packed.model.state_dict()
    held = {
        name: {
            "shape": list(p.shape),
            "split": p.is_distributed,
            "digest": hashlib.sha256(p.numpy()).hexdigest(),
        }
        for name, p in state.items()
    }
    Path(self.args.output_dir, f"held-{self.layout.process_rank}.json").write_text(json.dumps(held))


AdapterTrainer.fit = fit_and_note
for module, argv in json.loads(Path(sys.argv[1]).read_text()):
    if status := import_module(module).main(argv):
        sys.exit(status)
