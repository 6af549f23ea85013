"""`loraga recipe` lists the configs that come with the package, or copies one with all that it needs."""

from collections.abc import Sequence
from pathlib import Path

from loraga import console, usage
from loraga.config.files import config_chain, read_config_file
from loraga.errors import InputError, abbreviate
from loraga.launch.exits import exit_status
from loraga.storage import writing

# setup.py installs a checkout's configs/ as loraga/recipes/. An editable install leaves them where they are.
_INSTALLED = Path(__file__).with_name("recipes")
RECIPES = _INSTALLED if _INSTALLED.is_dir() else Path(__file__).parents[1] / "configs"


def main(argv: Sequence[str] | None = None) -> int:
    args = usage.parse("recipe", argv)
    return exit_status(lambda: _copy(Path(args.name).name, args.output.expanduser()) if args.name else _list())


def _list() -> None:
    for path in sorted(RECIPES.glob("*.yaml"), key=lambda path: path.stem):
        _, description = _opening_comment(path)
        console.say(f"  {path.stem:<16}{description.partition('. ')[0].rstrip('.')}")
    console.say("\n`loraga recipe NAME` copies one into configs/, with its data.")


def _copy(name: str, folder: Path) -> None:
    recipe = RECIPES / f"{name.removesuffix('.yaml')}.yaml"
    if not recipe.is_file():
        names = sorted(path.stem for path in RECIPES.glob("*.yaml"))
        raise InputError(f"there is no recipe {name}. The recipes are {', '.join(names)}.")
    sources = list(config_chain(recipe))
    for value in read_config_file(recipe).values():
        if Path(str(value)).is_relative_to(RECIPES):  # The recipe names a folder of data beside it.
            sources += sorted(Path(value).iterdir())
    # The launch command at the top of each recipe names the recipe's own place.
    copies = {
        folder / source.relative_to(RECIPES): source.read_bytes().replace(b" configs/", b" " + bytes(folder) + b"/")
        for source in sources
    }
    missing = [path for path in copies if not path.exists()]
    edited = [path for path in copies if path.exists() and (path.is_dir() or path.read_bytes() != copies[path])]
    if edited:
        raise InputError(f"this would replace your {abbreviate(edited)}. Give another folder with --output.")
    for path in missing:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(copies[path])
        console.say(f"Wrote {path}")
    command, _ = _opening_comment(folder / recipe.name)
    console.say(f"{folder / recipe.name} is ready to edit and to run:\n{command}")


def _opening_comment(recipe: Path) -> tuple[str, str]:
    """A recipe opens with its launch command, an empty comment and a description."""
    command, _, rest = recipe.read_text(encoding="utf-8").partition("\n#\n")
    return command.replace("#", " "), rest.splitlines()[0].removeprefix("# ")
