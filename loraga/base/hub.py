"""Finds a model's folder, downloading it from the Hugging Face Hub if it is named by its id."""

import re
from pathlib import Path

from loraga.errors import InputError, LoRAGAError
from loraga.storage import read_json

_SMALL_FILES = ["*.json", "*.model", "*.txt", "*.jinja"]
_WEIGHTS = ["model*.safetensors", "model_state*.pdparams"]
_NOT_OURS = ["*/*"]  # sub-folders hold other formats of the same model


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name))


def locate(name: str, *, weights: bool = True, key: str = "model_name_or_path") -> Path:
    """The local folder for `name`. A complete download is used without asking the Hub again."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{key}: {name} is a file. Give the folder that holds config.json.")
    if not is_hub_id(name):
        raise InputError(f"{key}: the folder {name} does not exist")

    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

    patterns = _SMALL_FILES + (_WEIGHTS if weights else [])
    try:
        cached = try_to_load_from_cache(name, "config.json")
        if isinstance(cached, str) and _is_complete(Path(cached).parent, weights):
            return Path(cached).parent
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=_NOT_OURS))
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"{key}: {name} is not a local folder, and the Hugging Face Hub did not provide it ({reason}). "
            "Check the name and your connection, and log in if the model is gated."
        ) from error
    except OSError as error:
        raise LoRAGAError(f"could not download {name}: {error}") from error


def _is_complete(folder: Path, weights: bool) -> bool:
    if not all((folder / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json")):
        return False
    if not weights or (folder / "model.safetensors").is_file():
        return True
    index = folder / "model.safetensors.index.json"
    return index.is_file() and all((folder / name).is_file() for name in set(read_json(index)["weight_map"].values()))


def portable_name(name: str) -> str:
    """`name` in a form that finds the same model from any working directory."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name
