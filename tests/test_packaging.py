"""The installed package, used from a folder that holds a trainer.py of the user's."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import loraga
from tests.support.commands import ROOT, finish, spawn

OUTSIDE = {"PYTHONPATH": ""}


def succeed(command, **options):
    code, output = finish(spawn(command, env=OUTSIDE, **options))
    assert code == 0, output[-4000:]
    return output


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.wide
def test_the_main_job_runs_once_installed(settings, tmp_path, source):
    copy, venv, work = tmp_path / "copy", tmp_path / "venv", tmp_path / "work"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "outputs", "build", "*.egg-info", "__pycache__"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    python = venv / "bin" / "python"
    if source == "wheel":
        succeed([sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, copy])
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
    (work / "config.json").write_text(json.dumps(settings | {"pipeline_parallel_degree": 2}))
    assert str(venv) in succeed([python, "-c", "import loraga; print(loraga.__file__)"], cwd=work)
    train = [venv / "bin" / "loraga-sft", "--config", "config.json"]
    if source == "wheel":
        succeed([python, "-m", "loraga.init", "--config", "config.json"], cwd=work)
        assert "Reusing" in succeed([venv / "bin" / "loraga-init", "--config", "config.json"], cwd=work)
        succeed(
            [python, "-m", "paddle.distributed.launch", "--nproc_per_node", 2, "--host", "127.0.0.1", *train],
            cwd=work,
        )
    else:
        succeed(train, cwd=work)
    assert (Path(settings["output_dir"]) / "adapter" / "lora_config.json").exists()


def test_the_version_is_the_changelogs_newest():
    versions = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert loraga.__version__ == versions[0] and len(set(versions)) == len(versions)


def test_importing_the_package_patches_and_loads_nothing():
    script = "import sys, loraga; loraga.setup_distributed(); loraga.LoRAGAConfig(); print(sorted(sys.modules))"
    modules = succeed([sys.executable, "-c", script])
    assert "'paddle'" not in modules and "'trainer'" not in modules and "gloo" not in modules
