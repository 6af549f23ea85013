"""Stores runs on text, whose tokens depend on the release's rules, as `make.py` stores runs on tokens.

The folder `1-text/` holds what commit 4870d7a wrote. Never write it again.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from tests.support import tiny
from tests.support.commands import GRPO, SFT, run

TEMPLATE = (
    "{{ strftime_now('%d %b %Y') }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
RUNS = {
    "chat": (SFT, {"chat_template": "template.jinja", "max_length": 90}),
    "plain": (SFT, {"prompt_template": "Q {src}:"}),
    "grpo": (GRPO, tiny.ROLLOUTS | {"chat_template": "template.jinja", "loraga_init_samples": 32}),
}


def conversation(number):
    texts = [f"Strike </s> {number}", "Brick.", "Again?", f"Fig {number}.</s>"]
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    messages[1] |= {"loss": number % 2 == 0}
    return {"messages": messages}


def main(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    tiny.write_jsonl(Path("train.jsonl"), map(conversation, range(12)))
    Path("template.jinja").write_text(TEMPLATE)
    tiny.write_model(Path("model"), hidden_size=16, intermediate_size=24, num_hidden_layers=1, dtype="float16")
    commands = {}
    for name, (module, keys) in RUNS.items():
        settings = tiny.settings("model", "train.jsonl", name) | {"lora_rank": 2, "save_steps": 2} | keys
        commands[name] = [module, settings]
        output = run(module, settings)
        for later in ("checkpoint-4", "adapter"):
            shutil.rmtree(output / later)
    Path("commands.json").write_text(json.dumps(commands, indent=1) + "\n")
    for path in [path for pattern in ("*.html", "*.png", ".lock") for path in folder.rglob(pattern)]:
        path.unlink()
    for path in folder.rglob("*.json"):  # The records name their base by its absolute path.
        path.write_text(path.read_text().replace(f"{folder}/", ""))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
