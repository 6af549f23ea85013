"""The installed package, used from a folder that holds a trainer.py of the user's."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

import loraga
from tests.support.commands import ROOT, TIMEOUT, finish, spawn

OUTSIDE = {"PYTHONPATH": ""}


def succeed(command, **options):
    code, output = finish(spawn(command, env=OUTSIDE, **options))
    assert code == 0, output[-4000:]
    return output


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.wide
def test_once_installed_it_copies_a_recipe_trains_it_and_chats(llama, tmp_path, source):
    copy, venv, work = tmp_path / "copy", tmp_path / "venv", tmp_path / "work"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "outputs", "build", "*.egg-info", "__pycache__"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    python = venv / "bin" / "python"
    if source == "wheel":
        succeed([sys.executable, "-m", "build", "--outdir", tmp_path, copy], cwd=venv)  # It builds from the sdist.
        (package,) = tmp_path.glob(f"loraga-{loraga.__version__}-*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "t"],
        ):
            succeed(["git", *words], cwd=copy)
        package = f"git+file://{copy}"
    succeed([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package])
    shutil.rmtree(copy)
    # The dependencies are borrowed from this environment. Its editable install of the checkout is not.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    work.mkdir()
    (work / "trainer.py").write_text("raise SystemExit('the wrong trainer')")
    assert str(venv) in succeed([python, "-c", "import loraga; print(loraga.__file__)"], cwd=work)
    command = venv / "bin" / "loraga"
    assert "loraga sft configs/demo.yaml" in succeed([command, "recipe", "demo"], cwd=work)
    small = ["--model_name_or_path", llama, "--max_steps", 2, "--loraga_init_samples", 4, "--learning_rate", 1e-3]
    if source == "wheel":
        alone = ["--config", "configs/demo.yaml", *small, "--pipeline_parallel_degree", 1]
        succeed([python, "-m", "loraga.init", *alone], cwd=work)
        assert "Reusing" in succeed([venv / "bin" / "loraga-init", *alone], cwd=work)
        launcher = [python, "-m", "paddle.distributed.launch", "--nproc_per_node", 2, "--host", "127.0.0.1"]
        succeed([*launcher, command, "sft", "configs/demo.yaml", *small], cwd=work)
    else:
        succeed([python, "-m", "loraga", "sft", "configs/demo.yaml", *small], cwd=work)
    assert "already finished" in succeed(
        [venv / "bin" / "loraga-sft", "configs/demo.yaml", *small, "--pipeline_parallel_degree", 1], cwd=work
    )

    chat = subprocess.run(
        [command, "chat", "configs/demo.yaml", "--max_new_tokens", "5"],
        input=b"Two mugs for Jun.\nAnd a lamp.\n",
        capture_output=True,
        cwd=work,
        env=os.environ | OUTSIDE,
        timeout=TIMEOUT,
    )
    assert chat.returncode == 0 and chat.stdout.strip(), chat.stderr
    assert chat.stderr.count(b"cut off by --max_new_tokens, after 5 tokens") == 2  # Two steps teach it no end.


def test_the_version_is_the_changelogs_newest():
    versions = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert loraga.__version__ == versions[0] and len(set(versions)) == len(versions)


def test_importing_the_package_patches_and_loads_nothing():
    script = "import sys, loraga; loraga.setup_distributed(); loraga.LoRAGAConfig(); print(sorted(sys.modules))"
    modules = succeed([sys.executable, "-c", script])
    assert "'paddle'" not in modules and "'trainer'" not in modules and "gloo" not in modules
