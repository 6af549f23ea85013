"""Which edits of a user's code a stored init notices, and which it lets pass."""

import itertools
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import loraga
from tests.support import stock, tiny
from tests.support.commands import GRPO, finish, init_factors, manifest, run, spawn, status, worst_error

REWARD = '''
import os, re, time
import text_tools
from text_tools import LIMIT

STARTED = (time.time(), os.getpid())
BONUS = 0.5
WORDS = {"alpha", "beta", "gamma"}
TABLE = {}
TABLE["x"] = 1
STRICT = True
if STRICT:
    TABLE["y"] = -1
for word in ("p", "q"):
    TABLE[word] = 2


def fill():
    TABLE["z"] = 30


fill()
calls = []
completion = "a global that the argument hides"


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, value):
        return self.factor * value


scale = Scale(0.25)


def unused():
    return 1


def score(*, prompt, completion, answer):
    """A docstring."""
    from lazy_tools import floor

    calls.append(STARTED)  # a comment
    letters = text_tools.letters(completion)
    return max(floor, min(LIMIT, scale(letters))) + BONUS * (completion in WORDS) + TABLE.get(completion, 0)
'''
FILES = {
    "reward.py": REWARD,
    "text_tools.py": "LIMIT = 9\nOTHER = 3\ndef letters(text):\n    return sum(map(str.isalpha, text))\n",
    "lazy_tools.py": "floor = -7\n",
}
HARMLESS = [
    ("# a comment", "# another\n\n"),
    ("A docstring.", "Another."),
    ("return 1", "return 2"),
    ("OTHER = 3", "OTHER = 4"),
    ("that the argument hides", "of no use"),
    ("min(LIMIT, scale(letters))", "min(\n        LIMIT,\n        scale(letters),\n    )"),
]
RELEVANT = [
    ("+ BONUS", "- BONUS"),
    ("BONUS = 0.5", "BONUS = 0.6"),
    ('"beta"', '"delta"'),
    ('TABLE["x"] = 1', 'TABLE["x"] = 2'),
    ("self.factor * value", "self.factor + value"),
    ("Scale(0.25)", "Scale(0.5)"),
    ("str.isalpha", "str.isdigit"),
    ("LIMIT = 9", "LIMIT = 8"),
    ("floor = -7", "floor = -6"),
    ("STRICT = True", "STRICT = False"),
    ('"q"', '"r"'),
    ("= 30", "= 31"),
]
PRINT_DIGEST = "from trainer.rl.rewards import Reward; print(Reward('reward.py:score').code_digest)"


def write_reward(folder, old="", new=""):
    assert any(old in text for text in FILES.values())
    folder.mkdir(exist_ok=True)
    for name, text in FILES.items():
        (folder / name).write_text(text.replace(old, new))
    return folder / "reward.py"


@pytest.fixture(autouse=True)
def forget_imports(monkeypatch):
    """A function after which the user's modules are loaded anew, as in another process."""
    path = list(sys.path)

    def forget():
        sys.path[:] = path
        for name in ("text_tools", "lazy_tools"):
            sys.modules.pop(name, None)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield forget
    forget()


def test_a_rewards_digest_follows_what_the_function_uses_and_nothing_else(tmp_path, forget_imports):
    from trainer.rl.rewards import Reward

    folders = (tmp_path / str(number) for number in itertools.count())

    def digest(*edit):
        forget_imports()
        return Reward(f"{write_reward(next(folders), *edit)}:score").code_digest

    original = digest()
    assert [edit for edit in HARMLESS if digest(*edit) != original] == []
    assert [edit for edit in RELEVANT if digest(*edit) == original] == []
    child = spawn([sys.executable, "-c", PRINT_DIGEST], cwd=tmp_path / "0", env={"PYTHONHASHSEED": "7"})
    assert finish(child) == (0, f"{original}\n")


def test_a_policys_init_is_reused_only_for_the_same_reward(settings, tmp_path, capsys, forget_imports):
    def rerun(*edit):
        forget_imports()
        shutil.rmtree(tmp_path / "out" / "adapter", ignore_errors=True)
        reward = f"{write_reward(tmp_path / 'code', *edit)}:score"
        return status(GRPO, settings | tiny.ROLLOUTS, reward=reward, max_steps=1, save_strategy="no")

    assert rerun() == 0
    assert rerun(*HARMLESS[0]) == 0 and "Reusing the init" in capsys.readouterr().out
    assert rerun("str.isalpha", "str.isupper") == 2
    assert "the code of the reward or the loss has changed" in capsys.readouterr().err


def test_the_releases_init_from_rollouts_is_reused(tmp_path, monkeypatch, capsys):
    from tests.released.test_released import COMMANDS, STORED

    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "released"))
    for folder in [Path("runs/ppo/adapter"), *Path("runs/ppo").glob("checkpoint-*")]:
        shutil.rmtree(folder)
    Path("runs/ppo/metrics.jsonl").unlink()
    assert "code" not in manifest(run(*COMMANDS["ppo"])) and "Reusing the init" in capsys.readouterr().out


LOSSES = """
import argparse, functools
import paddle
import paddle.nn.functional as F
from paddlenlp.transformers import LlamaForCausalLM
import loraga

options = argparse.Namespace(power=2, steps=100)
model_class, trainer_class, criterion, inner_criterion = LlamaForCausalLM, loraga.LoRAGATrainer, None, None

def powered(logits, labels, power):
    logits, kept = logits[0] if isinstance(logits, tuple) else logits, labels != -100
    return (F.cross_entropy(logits[kept], labels[kept], reduction="none") ** power).mean()

class Criterion(paddle.nn.Layer):
    def __init__(self, power):
        super().__init__()
        self.power, self.calls = power, 0

    def forward(self, logits, labels):
        self.calls += 1
        return powered(logits, labels, self.power)

def with_power(power):
    return lambda logits, labels: powered(logits, labels, power)
"""
OWN_TRAINER = """
class trainer_class(loraga.LoRAGATrainer):
    def compute_loss(self, model, inputs):
        return powered(model(input_ids=inputs["input_ids"]), inputs["labels"], self.power())

    def power(self):
        return options.power

    def unrelated(self):
        return options.steps + 100
"""
OWN_MODEL = """
class model_class(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        return {"loss": powered(super().forward(input_ids), labels, power=2)}
"""


@pytest.mark.parametrize(
    ("choice", "old", "new"),
    [
        ("criterion = Criterion(2)", "Criterion(2)", "Criterion(3)"),
        ("inner_criterion = Criterion(2)", "** power", "** (power + 1)"),
        ("criterion = with_power(2)", "with_power(2)", "with_power(3)"),
        ("criterion = functools.partial(powered, power=2)", "powered, power=2", "powered, power=3"),
        ("criterion = eval('lambda out, labels: powered(out, labels, 2)')", "labels, 2)", "labels, 3)"),
        ("# the stock loss", "# the stock loss", "criterion = Criterion(2)"),
        (OWN_TRAINER, "power=2", "power=3"),
        (OWN_MODEL, "labels, power=2", "labels, power=3"),
    ],
)
def test_a_scripts_init_is_reused_only_for_the_same_loss(llama, tmp_path, choice, old, new):
    def initialize(source, **arguments):
        (tmp_path / "script.py").write_text(source)
        script, base = runpy.run_path(str(tmp_path / "script.py"), run_name="__main__"), stock.load(llama)
        base.__class__, base.criterion = script["model_class"], script["inner_criterion"] or base.criterion
        parts = {"args": stock.arguments(tmp_path, **arguments), "criterion": script["criterion"]}
        parts |= {"train_dataset": tiny.token_rows(4, seed=1), "data_collator": stock.collate}
        trainer = script["trainer_class"](model=stock.with_lora(base), **parts)
        trainer.initialize()
        trainer.initialize()  # By now the criterion has counted its calls.
        return (tmp_path / "init" / "manifest.json").stat().st_mtime_ns

    source = LOSSES + choice
    written, first = initialize(source), init_factors(tmp_path)
    assert initialize("# a new first line\n" + source.replace("steps=100", "steps=5").replace("+ 100", "")) == written
    with pytest.raises(loraga.InputError, match="the code of the reward or the loss has changed"):
        initialize(source.replace(old, new))
    initialize(source.replace(old, new), overwrite_output_dir=True)
    assert worst_error(init_factors(tmp_path), first) > 1e-2
