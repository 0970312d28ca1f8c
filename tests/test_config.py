import re
import subprocess
import sys
from pathlib import Path

import pytest

from qlora_kit import UserError, init, load_config
from qlora_kit.config import Source, keys

ROOT = Path(__file__).parent.parent
LEAST = "model: m\ndata: {train: d.jsonl}\n"


def load(tmp_path, text, *overrides, encoding="utf-8"):
    (tmp_path / "job.yaml").write_text(text, encoding)
    return load_config(tmp_path / "job.yaml", overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_exponent_is_a_number(tmp_path, encoding):
    config = load(tmp_path, LEAST + "train:\r\n  learning_rate: 3e-4\r\nlora:\r\n", encoding=encoding)
    assert (config.train.learning_rate, config.lora.r, config.output_dir) == (3e-4, 16, "runs/job")


def test_overrides_win_and_text_stays_text(tmp_path):
    words = ["lora.r=4", "data.system=Rule: be brief", "output_dir=007", "train.memory_limit=2GiB", "data.eval=1e-1"]
    words += ["lora.target_modules=q_proj,v_proj", "data.train.split=test", "data.columns.prompt=1"]
    config = load(tmp_path, LEAST + "lora: {r: 8, alpha: 3}", *words)
    assert (config.lora.r, config.lora.alpha, config.lora.target_modules) == (4, 3, ["q_proj", "v_proj"])
    assert (config.data.system, config.output_dir, config.train.memory_limit) == ("Rule: be brief", "007", 2**31)
    assert (config.data.eval, config.data.train[0].split, config.data.columns) == (0.1, "test", {"prompt": "1"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LEAST + "train: {learnig_rate: 1}", "Did you mean 'train.learning_rate'"),
        (LEAST + "learning_rate: 1", "Did you mean 'train.learning_rate'"),
        (LEAST + "lora: {rank: 1}", "Did you mean 'lora.r'"),
        (LEAST + "train: {gradient_accumulation_steps: 4}", "train.batch_size"),
        (LEAST + "lora: {r: 1, r: 2}", "'r' is repeated on line 3"),
        (LEAST + "train: {batch_size: yes}", "train.batch_size: expected a number"),
        (LEAST + "train: {learning_rate: .nan}", "train.learning_rate"),
        (LEAST + "train: {memory_limit: 12}", "with its unit"),
        (LEAST + "train: {epochs: 1e-9}", "train.epochs: .*0.000001"),
        (LEAST + "train: {max_steps: 1e24}", "train.max_steps"),
        (LEAST + "train: {learning_rate: 2e40}", "train.learning_rate: .*equal to 1"),
        ("model: m\ndata: {train: [{path: a, weight: 1e-6}, b]}", "10,000 times"),
        ("model: m\ndata: {train: d, columns: {prompt: {Body}}}", "must be in quotes"),
        (LEAST + "train: {patience: 2}", "needs data.eval"),
        ("model: m\ndata: {train: d, eval: 5}", "between 0 and 1"),
        ("model: m\ndata: {train: [{path: d, wieght: 2}]}", "Did you mean 'data.train.weight'"),
        ("model: m\ndata: {train: [{pth: d}]}", "Did you mean 'data.train.path'"),
        ("model: m", "needs 'data.train'"),
        ("- a", "must hold keys"),
        ("a: [", "not valid YAML"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


def test_a_date_reaches_the_template_as_text(tmp_path):
    config = load(tmp_path, "model: m\ndata: {train: d, template_args: {day: 2027-01-04}}")
    assert config.data.template_args == {"day": "2027-01-04"}


def test_a_mistake_exits_with_2_before_torch_is_imported(tmp_path):
    (tmp_path / "job.yaml").write_text(LEAST)
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", tmp_path / "job.yaml", "train.epoch=2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "train.epochs" in done.stderr
    assert not re.search("Traceback|torch|transformers", done.stderr)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_are_valid(path):
    assert load_config(path).output_dir == f"runs/{path.stem}"


def test_the_starter_is_the_shipped_config(tmp_path):
    assert load_config(init(tmp_path)) == load_config(ROOT / "configs/llama.yaml", ["data.train=orders.jsonl"])
    assert (tmp_path / "orders.jsonl").stat().st_size
    with pytest.raises(UserError, match="already exists"):
        init(tmp_path)


def test_the_manual_lists_exactly_the_keys():
    listed = re.findall(
        r"^\| `([\w.]+)` \|", (ROOT / "docs/configuration.md").read_text().partition("## Coming from")[0], re.MULTILINE
    )
    assert sorted(listed) == sorted([*keys(), *keys(Source)])
