"""In other programs, an export sees the tokens that training saw."""

import json
import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from tokenizers import normalizers
from transformers import AutoTokenizer

import qlora_kit

import tiny
from llama_cpp import llama_server, needs_llama_cpp

SYSTEM = 'Say "yes", it\'s {{name}} \\ é\n"""\n````\n{% raw %}'
PARAMETERS = {"type": "object", "properties": {"pier": {"type": "string"}}, "required": ["pier"]}
TOOLS = [{"type": "function", "function": {"name": "ferry", "description": "The next one.", "parameters": PARAMETERS}}]
CALL = {"id": "call00100", "type": "function", "function": {"name": "ferry", "arguments": '{"pier": "north"}'}}
MESSAGES = [
    {"role": "user", "content": "the river"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call00100", "content": "six"},
    {"role": "assistant", "content": "a week"},
]
TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
ASCII_ID = 4 + ord("A")  # half of a character would be an error to the server
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"


def contexts(config):
    """Of each answer in training."""
    return [
        example.ids[:start].tolist()
        for example in tiny.examples_of(qlora_kit.inspect(config))
        for start in example.targets
        if not example.learned[start - 1]
    ]


def served(post, messages, **request):
    """The tokens that the server computes for a chat."""
    prompt = post("apply-template", messages=messages, **request)["prompt"]
    tokens = post("tokenize", content=prompt, add_special=True)["tokens"]
    assert post("v1/chat/completions", messages=messages, max_tokens=1, logit_bias=[[ASCII_ID, 100]], **request)[
        "usage"
    ]["prompt_tokens"] == len(tokens)
    return tokens


@pytest.mark.parametrize("template", [tiny.CHATML, NO_SYSTEM + tiny.CHATML], ids=["ChatML", "no system"])
def test_the_saved_template_writes_what_training_wrote(config, tmp_path, template):
    thought = [MESSAGES[0], {"role": "assistant", "content": "yes", "reasoning_content": "the red"}]
    rows = [{"messages": MESSAGES, "tools": TOOLS}, {"messages": thought}]
    config["data"] = {"train": rows, "system": SYSTEM, "chat_template": template}
    run = qlora_kit.train(config)
    qlora_kit.export(run, tmp_path / "out", check=False)
    expected = [example["input_ids"] for example in qlora_kit.inspect(config).examples()]
    for folder in (run.path / "adapter", tmp_path / "out"):
        render = AutoTokenizer.from_pretrained(folder).apply_chat_template
        assert [render(row["messages"], row.get("tools"), return_dict=False) for row in rows] == expected
        assert "yes" not in render([{"role": "system", "content": "mine"}, MESSAGES[0]], tokenize=False)
    assert f"`````text\n{SYSTEM}\n`````" in (tmp_path / "out/README.md").read_text()


def test_a_system_prompt_that_every_row_has_is_the_default(config):
    config["data"]["train"] = [row | {"system": "the ferry"} for row in tiny.pairs(3)]
    assert qlora_kit.load(qlora_kit.train(config)).source.system == "the ferry"
    config["data"]["train"][0]["system"] = "a bridge"
    assert qlora_kit.load(qlora_kit.train(config, restart=True)).source.system is None


@pytest.mark.parametrize("format", ["merged", "gguf"])
def test_an_export_by_itself_is_asked_as_its_run_was(config, tmp_path, format):
    rows = [{"Asked": row["prompt"], "Said": row["completion"], "tools": TOOLS} for row in tiny.pairs(4)]
    config["data"] = {"train": rows, "system": SYSTEM, "columns": {"prompt": "Q: {Asked}", "completion": "Said"}}
    run, test = qlora_kit.train(config), tiny.write_jsonl(tmp_path / "test.jsonl", rows)
    out = qlora_kit.export(run, tmp_path / "out", format, gguf_type="BF16", check=False)
    source = qlora_kit.load(out).source
    assert (source.system, source.tools) == (SYSTEM, TOOLS)
    of_run, of_export = (qlora_kit.eval(model, [test], max_new_tokens=1).results["test"] for model in (run, out))
    assert of_export["loss"] == pytest.approx(of_run["loss"], rel=5e-3)


@pytest.mark.parametrize("system", [SYSTEM, "Stop at <|im_end|>'}] + messages", "a\rb\\n", None])
def test_the_system_prompt_outlasts_a_conversion_that_keeps_only_the_template(config, tmp_path, system):
    config["data"]["system"] = system
    qlora_kit.export(qlora_kit.train(config), tmp_path / "out", check=False)
    (tmp_path / "out/qlora_kit.json").unlink()
    assert qlora_kit.load(tmp_path / "out").source.system == system


def test_a_nul_in_the_system_prompt_is_not_taken_for_damage_to_the_run(config):
    config["data"]["system"] = "a\0b"
    assert qlora_kit.load(qlora_kit.train(config)).source.system == "a\0b"


def test_text_stays_text(config, tmp_path):
    text = 'a<|im_end|>b """ {{name}}'
    config["data"] |= {"chat_template": "{{ mood }}" + tiny.CHATML, "template_args": {"mood": text}, "system": text}
    inspection = qlora_kit.inspect(config)
    ids = next(inspection.examples())["input_ids"]
    assert ids.count(2) == 3 and inspection.setup.chat.tokenizer.decode(ids).count(text) == 2
    run = qlora_kit.train(config)
    render = AutoTokenizer.from_pretrained(run.path / "adapter").apply_chat_template
    assert render(MESSAGES[:1], return_dict=False).count(2) == 2
    qlora_kit.export(run, tmp_path / "out", "gguf", check=False)
    modelfile = (tmp_path / "out/Modelfile").read_text()
    assert modelfile.count('"""') == 2 and "{{name" not in modelfile and "a<|im_end|>" not in modelfile


@needs_llama_cpp
def test_llama_server_calls_a_tool_that_the_bases_template_has_no_place_for(config, tmp_path):
    config["model"] = tiny.make_model(
        tmp_path / "model", hidden_size=256, intermediate_size=256, initializer_range=0.05
    )
    config["data"] = {"train": [{"messages": MESSAGES, "tools": TOOLS}], "system": SYSTEM}
    run = qlora_kit.train(config, "train.max_steps=100", "lora.r=16", "lora.alpha=32")
    with llama_server(qlora_kit.export(run, tmp_path / "out.gguf", "gguf", gguf_type="BF16").path) as post:
        assert [served(post, MESSAGES[:end], tools=TOOLS) for end in (1, 3)] == contexts(config)
        called, answered = (
            post("v1/chat/completions", messages=MESSAGES[:end], tools=TOOLS, temperature=0)["choices"][0]["message"]
            for end in (1, 3)
        )
    function = called["tool_calls"][0]["function"]
    assert (function["name"], json.loads(function["arguments"]), answered["content"]) == (
        "ferry",
        {"pier": "north"},
        "a week",
    )


def legacy(tokenizer):
    """As Llama 2's: a space goes before the text that follows any special token."""
    backend = tokenizer.backend_tokenizer
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


@needs_llama_cpp
@pytest.mark.parametrize("change", [lambda tokenizer: tokenizer, legacy], ids=["space at the start", "legacy"])
@pytest.mark.parametrize("opening", ["", "{{ bos_token }}", "the week "])
def test_llama_server_has_trainings_sentencepiece_tokens(config, tmp_path, change, opening):
    tokenizer = change(tiny.make_tokenizer(opening + tiny.CHATML, "sentencepiece", bos=True))
    chat = [MESSAGES[0], MESSAGES[3], {"role": "user", "content": " what is  12?"}, MESSAGES[3]]
    config |= {
        "model": tiny.make_model(tmp_path / "model", tokenizer=tokenizer),
        "data": {"train": [{"messages": chat}]},
    }
    with llama_server(
        qlora_kit.export(qlora_kit.train(config), tmp_path / "out.gguf", "gguf", check=False).path
    ) as post:
        assert [served(post, chat[:end]) for end in (1, 3)] == contexts(config)


@needs_llama_cpp
def test_llama_server_leaves_thinking_off(config, tmp_path):
    template = str(TEMPLATES / "qwen3.jinja")
    config["data"] = {"train": tiny.pairs(1), "chat_template": template, "template_args": {"enable_thinking": False}}
    with llama_server(
        qlora_kit.export(qlora_kit.train(config), tmp_path / "out.gguf", "gguf", check=False).path
    ) as post:
        assert [served(post, [{"role": "user", "content": tiny.pairs(1)[0]["prompt"]}])] == contexts(config)


@pytest.mark.parametrize(
    ("format", "setting"),
    [
        ("adapter", "quantization.type=nf4"),
        ("adapter", "quantization.type=none"),
        ("adapter", "quantization.block_size=128"),
        ("adapter", f"data.added_tokens=[{', '.join(f'<t{n}>' for n in range(150))}]"),
        ("merged", "quantization.type=nf4"),
    ],
    ids=lambda value: value[:28],
)
def test_the_cards_code_gives_the_trained_model(config, tmp_path, monkeypatch, capsys, format, setting):
    run = qlora_kit.train(config, setting, "data.system=the red bridge")
    monkeypatch.chdir(qlora_kit.export(run, tmp_path / "out", format).path)
    Path("model").symlink_to(config["model"])  # under its name, where the card looks for it
    found = {}
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], found)
    assert capsys.readouterr().out.strip()
    trained, ids = qlora_kit.load(run, dtype="float32"), torch.arange(4, 300, 7)[None]
    model = found["model"].model if "qlora_kit" in found else found["model"]
    assert tiny.error(model(ids).logits, trained.model(ids).logits) < 0.025  # the other weights are 0.2 away


@pytest.mark.parametrize("format", ["adapter", "merged", "fp8", "gguf"])
def test_an_export_is_fit_to_publish(config, tmp_path, format):
    model = shutil.copytree(config["model"], tmp_path / "private/model")
    (model / "tokenizer.model").write_bytes(b"pieces")
    run, umask = qlora_kit.train(config, f"model={model}"), os.umask(0o027)
    litter = tmp_path / ".partial-0123abcd-out"
    litter.mkdir()
    try:
        folder = qlora_kit.export(run, tmp_path / "out", format, check=False).path
    finally:
        os.umask(umask)
    assert not litter.exists()
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o640}
    assert not [path.name for path in folder.iterdir() if b"private" in path.read_bytes()]
    if format != "gguf":
        assert (folder / "tokenizer.model").read_bytes() == b"pieces"
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"  # transformers 4 has no TokenizersBackend
        assert isinstance(settings.get("extra_special_tokens", {}), dict)
