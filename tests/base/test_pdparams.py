"""A `.pdparams` file gives the arrays that `paddle.load` gives, and runs nothing."""

import json
import os
import pickle
from collections import OrderedDict
from functools import partial

import ml_dtypes
import numpy as np
import paddle
import pytest

from loraga import generate
from loraga.base.pdparams import read_pdparams
from loraga.errors import InputError
from tests.support import stock, tiny
from tests.support.commands import INIT, SFT, export_status, run, status


class Call:
    """Unpickling this calls the function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "code-has-run"


@pytest.fixture
def marking(marker):
    """A pickle that makes the marker."""
    return pickle.dumps({"weight": Call(os.mkdir, str(marker))})


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_every_form_that_paddle_saves_is_read_as_paddle_reads_it(tmp_path, protocol):
    values = np.random.default_rng(0).standard_normal((3, 5), "float32")
    tensors = {name: paddle.to_tensor(values).astype(name) for name in ("float32", "float16", "bfloat16", "int64")}
    arrays = {"transposed": values.T, "empty": values[:0], "no axes": np.array(2.5), "flags": values > 0}
    pieces = {"big@@.0": values.ravel()[:9], "big@@.1": values.ravel()[9:]}
    listing = {"UnpackBigParamInfor@@": {"big": {"OriginShape": values.shape, "slices": list(pieces)}}}
    forms = {
        "state dict": tensors,
        "tensors among other values": OrderedDict(tensors, step=np.int64(3)),
        "arrays": arrays,
        "dense tensor": {"dense": tensors["float32"].value().get_tensor(), "step": 3},
        "pieces": pieces | listing,
    }
    for form, content in forms.items():
        path = tmp_path / f"{form}.pdparams"
        paddle.save(content, str(path), protocol=protocol)
        found, expected = read_pdparams(path), paddle.load(str(path), return_numpy=True)
        assert found and set(found) == set(expected) - {"step"}, form
        for name, array in found.items():
            wanted = expected[name].view(ml_dtypes.bfloat16) if name == "bfloat16" else expected[name]
            assert array.dtype == wanted.dtype and np.array_equal(array, wanted), (form, name)


def test_arrays_that_a_converter_pickled_itself_are_read(tmp_path):
    arrays = {name: np.arange(6).reshape(2, 3).T.astype(name) for name in ("float32", "bfloat16")}
    as_by_numpy_2 = pickle.dumps(arrays, 3).replace(b"numpy.core.", b"numpy._core.")
    for content in (pickle.dumps(arrays, 5), as_by_numpy_2):
        (tmp_path / "file").write_bytes(content)
        found = read_pdparams(tmp_path / "file")
        assert all(found[name].dtype == name and np.array_equal(found[name], arrays[name]) for name in arrays)


def test_anything_but_arrays_of_numbers_is_refused(tmp_path, marker):
    whole, path = pickle.dumps({"weight": np.ones(99)}), tmp_path / "file"
    for content, message in (
        (pickle.dumps({"weight": Call(eval, f"open({str(marker)!r}, 'w')", {})}), "a call of eval"),
        (pickle.dumps({"weight": Call(np.load, str(path))}), "a reference to numpy.load"),
        (pickle.dumps({"weight": np.array([None])}), "an array of object"),
        (pickle.dumps({"weight": np.ones(2, ">f4")}), "big-endian"),
        (pickle.dumps([np.ones(2)]), "damaged"),
        (whole[:-50], "truncated"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            read_pdparams(path)
    assert not marker.exists()


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_models_file_runs_no_code(settings, tmp_path, marker, marking, capsys, is_sharded):
    model = tiny.write_model(tmp_path / "model")
    (model / "model.safetensors").unlink()
    file = model / ("model_state-00001-of-00001.pdparams" if is_sharded else "model_state.pdparams")
    file.write_bytes(marking)
    if is_sharded:
        (model / "model_state.pdparams.index.json").write_text(json.dumps({"weight_map": {"weight": file.name}}))
    for command in (
        partial(status, INIT, settings, model_name_or_path=model),
        partial(generate.main, ["--model", str(model), "--prompt", "a"]),
    ):
        assert command() == 2 and not marker.exists()
        assert f"{file} holds a reference to posix.mkdir" in capsys.readouterr().err


def test_an_adapters_file_runs_no_code(llama, tmp_path, marker, marking, capsys):
    stock.with_lora(stock.load(llama)).save_pretrained(str(tmp_path / "adapter"))
    (tmp_path / "adapter" / "lora_model_state.pdparams").write_bytes(marking)
    assert export_status(tmp_path / "adapter", "peft", tmp_path / "peft", "--base", llama) == 2
    assert not marker.exists() and "posix.mkdir" in capsys.readouterr().err


def test_a_checkpoint_cannot_point_a_run_at_a_pickle(settings, marker, marking):
    settings |= {"load_best_model_at_end": True, "evaluation_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    folder = run(SFT, settings, max_steps=1) / "checkpoint-1"
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 1, "best_model_checkpoint": str(folder)}))
    (folder / "lora_model_state.pdparams").write_bytes(marking)
    try:
        run(SFT, settings, max_steps=2)
    finally:
        assert not marker.exists()
