"""Imports run one way, in the order that docs/architecture.md lists the packages."""

import ast
import re

from tests.support.commands import ROOT


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_package_imports_only_those_above_it_on_the_architecture_page():
    page = (ROOT / "docs" / "architecture.md").read_text()
    listed = [name.replace("/", ".") for name in re.findall(r"^\| `(loraga/\w+|trainer|tools)` \|", page, re.M)]
    present = [f"loraga.{path.parent.name}" for path in ROOT.glob("loraga/*/__init__.py")]
    assert sorted(listed) == sorted([*present, "trainer", "tools"])
    for index, package in enumerate(listed):
        later = tuple(f"{name}." for name in listed[index + 1 :])
        for path in (ROOT / package.replace(".", "/")).rglob("*.py"):
            assert not [name for name in imported_packages(path) if f"{name}.".startswith(later)], path


def test_the_modules_at_the_top_of_loraga_never_import_trainer():
    for path in ROOT.glob("loraga/*.py"):
        assert not [name for name in imported_packages(path) if name.split(".")[0] == "trainer"], path


def test_data_goes_from_files_to_batches_and_meets_the_model_only_there():
    def stages_imported_by(folder):
        names = [name for path in (ROOT / "loraga" / folder).glob("*.py") for name in imported_packages(path)]
        return {name.split(".")[2] for name in names if name.startswith("loraga.data.")}

    assert stages_imported_by("data/files") == {"files"}
    assert stages_imported_by("data/examples") <= {"files", "examples", "batches"}
    for folder in ("data/batches", "parallel", "model", "estimate"):
        assert stages_imported_by(folder) == {"batches"}, folder
