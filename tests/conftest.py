import gc
import os
import re
import sys
import tempfile
from functools import cache
from itertools import groupby

import pytest


def wants_gpu(markers):
    return any(
        not negation for negation in re.findall(r"(not\s+)?\b(?:gpu|paging)\b", re.sub(r"not\s*\(.*?\)", "", markers))
    )


def pytest_configure(config):
    """All but the GPU tests run on the CPU, wherever they are. None leaves anything in the user's caches."""
    if not wants_gpu(config.option.markexpr):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and the tests run side by side
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    config.add_cleanup(gc.unfreeze)  # or Triton reports its own objects as leaks
    os.environ.update(HF_ASSETS_CACHE=scratch.name, HF_DATASETS_CACHE=scratch.name, WANDB_MODE="offline")
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"  # ample for a slow mirror. The hub's client overflows on one of years.


@cache
def freeze_imports(count):
    """Every run collects garbage, and need not walk all that the libraries have imported, early or late."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    import torch

    freeze_imports(len(sys.modules) // 20)
    if (item.get_closest_marker("gpu") or item.get_closest_marker("paging")) and not torch.cuda.is_available():
        if wants_gpu(item.config.option.markexpr):
            pytest.fail("-m asks for the GPU tests, and torch finds no GPU", pytrace=False)
        pytest.skip("needs a GPU, and -m gpu or -m paging")


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """family(name) gives the folders of a tiny model and of a non-zero adapter for it."""
    import tiny

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        model = tiny.make_model(folder / "model", name)
        return model, tiny.random_adapter(model, folder / "adapter")

    return make


@pytest.fixture
def offer(monkeypatch, capsys):
    """offer(kernels) makes the CPU have those fused attention kernels."""
    from qlora_kit.kernels import attention

    import varlen_on_cpu

    varlen_on_cpu.register()
    attention.choose_kernel.cache_clear()
    yield lambda *kernels: monkeypatch.setattr(attention, "fused_kernels", lambda heads: list(kernels))
    attention.choose_kernel.cache_clear()
    assert "Going on without" not in capsys.readouterr().err  # or the tiles would have passed the test in their place


@pytest.fixture
def config(family, tmp_path):
    import tiny

    return {
        "model": family("llama")[0],
        "output_dir": str(tmp_path / "run"),
        "quantization": {"compute_dtype": "float32"},
        "lora": {"r": 4, "alpha": 8},
        "data": {"train": tiny.write_jsonl(tmp_path / "train.jsonl", tiny.pairs(22))},
        "train": {"batch_size": 4, "learning_rate": 5e-3, "samples": 0},
    }


@pytest.fixture
def config_file(config, tmp_path):
    import yaml

    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    return str(tmp_path / "config.yaml")


SHORT = {"<|im_start|>user\n": "U:", "<|im_start|>assistant\n": "A:", "<|im_start|>system\n": "S:"}
SHORT |= {"<|im_start|>tool\n": "T:", "<|im_end|>⟧\n": "¶⟧", "<|im_end|>\n": "¶", "<|im_end|>": "¶"}


@pytest.fixture
def marked(config, tmp_path):
    """marked(source, **data) gives each example's text, such as `U:question¶A:⟦answer¶⟧`. ⟦ ⟧ marks what is learned.

    With `content`, the source is the name of a file to write first.
    """

    import qlora_kit

    def read(source, content=None, **data):
        if content is not None:
            (tmp_path / source).write_bytes(content.encode() if isinstance(content, str) else content)
        config["data"] = {"train": str(tmp_path / source) if isinstance(source, str) else source, **data}
        inspection, texts = qlora_kit.inspect(config), []
        for example in inspection.examples():
            text = ""
            for is_learned, run in groupby(zip(*map(example.get, ("learned", "input_ids")), strict=True), _first):
                piece = inspection.setup.chat.tokenizer.decode([id_ for _, id_ in run])
                text += f"⟦{piece}⟧" if is_learned else piece
            for long, short in SHORT.items():
                text = text.replace(long, short)
            texts.append(text)
        return texts

    return read


def _first(pair):
    return pair[0]
