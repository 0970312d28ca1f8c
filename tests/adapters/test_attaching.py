import shutil

import pytest
from safetensors.torch import load_file, save_file

import qlora_kit
from qlora_kit import UserError


@pytest.mark.parametrize("change", [lambda t: t.popitem(), lambda t: t.update({f"x.{k}": t.pop(k) for k in list(t)})])
def test_an_adapter_whose_keys_dont_match_is_an_error(family, tmp_path, change):
    folder = shutil.copytree(family("llama")[1], tmp_path / "adapter")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "adapter_model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "adapter_model.safetensors")
    for use in (qlora_kit.load, lambda folder: qlora_kit.export(folder, tmp_path / "out", check=False)):
        with pytest.raises(UserError, match="adapter"):
            use(folder)
