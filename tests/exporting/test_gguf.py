"""GGUF exports in real llama.cpp, whose programs must be on the PATH."""

import gguf
import pytest
import torch
from tokenizers import normalizers
from transformers import AutoTokenizer

import qlora_kit
from qlora_kit import UserError
from qlora_kit.weights.gguf.tokenizer import SPLITTERS

import families
import sweep
import tiny
from llama_cpp import TEXT, llama_answer, llama_perplexity, llama_server, llama_tokens, needs_llama_cpp

SPLIT = {name: steps[0] for steps, name in SPLITTERS.items()}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = {
    "llama3": ("llama", SPLIT["llama-bpe"], {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}}),
    "tied": ("tied", "bytes", {}),
    "mistral": ("mistral", "sentencepiece", {"sliding_window": None}),
    "nemo": ("mistral", SPLIT["tekken"], {"sliding_window": None, "head_dim": 32}),
    "qwen2": ("qwen2", SPLIT["qwen2"], {"use_sliding_window": False, "layer_types": None}),
    "qwen3": ("qwen3", SPLIT["qwen2"], {}),
}


@needs_llama_cpp
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_has_the_same_tokens_and_predictions(tmp_path, case):
    name, kind, changes = CASES[case]
    model = tiny.make_model(tmp_path / "model", name, tiny.make_tokenizer(kind=kind), vocab_size=448, **changes)
    adapter = tiny.random_adapter(model, tmp_path / "adapter")
    path = qlora_kit.export(adapter, tmp_path / "out.gguf", "gguf", gguf_type="bf16").path
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert llama_tokens(path, f"<s>{TEXT}", tmp_path) == tokenizer(f"<s>{TEXT}").input_ids

    text = " " + " ".join(tiny.sentences(90))
    (tmp_path / "long").write_text(text)
    ids = torch.tensor([tokenizer(text).input_ids[:128]])
    labels = ids.masked_fill(torch.arange(128) <= 64, -100)  # it scores the second half
    expected = tiny.stock_tuned(model, adapter, kind="none")(input_ids=ids, labels=labels).loss.exp().item()
    assert llama_perplexity(path, tmp_path / "long") == pytest.approx(expected, rel=0.01)
    read = qlora_kit.load(path, dtype="float32")
    assert read.model(input_ids=ids, labels=labels).loss.exp().item() == pytest.approx(expected, rel=0.01)
    assert read.chat.tokenizer(f"<s>{TEXT}").input_ids == tokenizer(f"<s>{TEXT}").input_ids


def as_gemmas(tokenizer):
    tokenizer.backend_tokenizer.pre_tokenizer = None
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(" ", "▁")
    return tokenizer


@needs_llama_cpp
@pytest.mark.parametrize(
    ("kind", "splitter", "changes"),
    [
        ("qwen3_5", "qwen35", {}),
        ("gemma3", None, {}),
        ("gemma4", None, {"final_logit_softcapping": 30.0, "use_double_wide_mlp": True}),
        ("gemma4", None, {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "attention_k_eq_v": True}),
        ("mistral3", "tekken", {}),
        ("qwen3_moe", "qwen2", {"norm_topk_prob": True}),
        ("qwen3_5_moe", "qwen35", {}),
        ("granitemoe", "qwen2", {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}),
    ],
)
def test_llama_cpp_predicts_as_we_do_for_a_checkpoint_in_its_hub_class(tmp_path, kind, splitter, changes):
    tokenizer = (
        tiny.make_tokenizer(kind=SPLIT[splitter])
        if splitter
        else as_gemmas(tiny.make_tokenizer(kind="sentencepiece", bos=True))
    )
    model = families.make_model(tmp_path / "model", kind, tokenizer, **changes)
    run = qlora_kit.train(sweep.config_for(model, tmp_path), "data.chat_template={{ bos_token }}" + tiny.CHATML)
    path = qlora_kit.export(run, tmp_path / "out.gguf", "gguf", gguf_type="bf16").path
    assert llama_tokens(path, TEXT, tmp_path) == tokenizer(TEXT).input_ids
    trained, errors = qlora_kit.load(run, dtype="float32").model, []
    with llama_server(path) as post:
        for length in range(5, 100, 9):
            ids = [0, *range(270, 270 + length)]
            answer = post(
                "completion",
                prompt=ids,
                n_predict=1,
                n_probs=40,
                cache_prompt=False,
                logit_bias=[[tokenizer.convert_tokens_to_ids("a"), 100]],
            )
            top = answer["completion_probabilities"][0]["top_logprobs"]
            expected = trained(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1)
            errors.append(max(abs(token["logprob"] - expected[token["id"]].item()) for token in top))
    assert sorted(errors)[-3] < 0.15  # rounding alone upsets a sharp attention now and then
    read = qlora_kit.load(path, dtype="float32")
    assert read.chat.tokenizer(TEXT).input_ids == tokenizer(TEXT).input_ids
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.pairs(6))
    assert qlora_kit.compare(qlora_kit.load(run, dtype="float32"), read, rows).kl < 0.01


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_llama_cpp_gives_the_tuned_answer_and_stops(config, tmp_path, kind):
    config["model"] = tiny.make_model(
        tmp_path / "model", hidden_size=256, intermediate_size=256, initializer_range=0.05
    )
    config["data"] = {
        "train": [{"prompt": "red", "completion": "a bridge"}, {"prompt": "blue", "completion": "the river"}],
        "system": "S",
    }
    qlora_kit.export(qlora_kit.train(config, "train.max_steps=80"), tmp_path / "out", "gguf", gguf_type=kind)
    prompt = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nblue<|im_end|>\n<|im_start|>assistant\n"
    assert llama_answer(tmp_path / "out/model.gguf", prompt) == "the river"
    assert kind[:4] in {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "out/model.gguf").tensors}
    modelfile = (tmp_path / "out/Modelfile").read_text()
    assert all(line in modelfile for line in ("FROM ./model.gguf", 'SYSTEM """S"""', 'PARAMETER stop "<|im_end|>"'))


def test_what_it_doesnt_cover_is_refused(family, tmp_path, monkeypatch):
    odd = tiny.make_model(tmp_path / "odd", tokenizer=tiny.make_tokenizer(kind=r"\w+"))
    for adapter in (family("gemma2")[1], tiny.random_adapter(odd, tmp_path / "adapter")):
        with pytest.raises(UserError, match="convert_hf_to_gguf"):
            qlora_kit.export(adapter, tmp_path / "out", "gguf")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="llama-quantize on the PATH"):
        qlora_kit.export(family("llama")[1], tmp_path / "out", "gguf", gguf_type="Q4_K_M")
    assert not (tmp_path / "out").exists()
