"""Tiny models and tokenizers with random weights, and stock transformers + PEFT as the reference to compare with."""

import json
from functools import cache

import numpy as np
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedTokenizerFast

from qlora_kit.packing import Example

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
WORDS = (
    "the a of river bridge market ferry week user assistant system what is plus answer yes no red green blue".split()
)
SHAPE = {
    "vocab_size": 448,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,  # sharp attention, so that a wrong mask shows
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
FAMILIES = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 6}),
    "qwen2": ("qwen2", {"use_sliding_window": True, **MIXED}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma2": ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **MIXED}),
    "gemma3": ("gemma3_text", {"head_dim": 16, **MIXED}),
    "phi3": ("phi3", {}),
    "longrope": ("phi3", {"original_max_position_embeddings": 32, "rope_parameters": LONGROPE}),
    "granite": ("granite", {"logits_scaling": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.3}),
    "gpt2": ("gpt2", {"tie_word_embeddings": True}),
    "moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
    "hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
}


def sentences(count, seed=0, longest=12):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(2, longest))) for _ in range(count)]


def pairs(count, seed=0):
    return [
        {"prompt": p, "completion": c} for p, c in zip(sentences(count, seed), sentences(count, seed + 99), strict=True)
    ]


def preferences(count, labelled=False):
    rows = zip(sentences(count), sentences(count, 1), sentences(count, 2), strict=True)
    if labelled:
        return [{"prompt": p, "completion": c, "label": bool(number % 3)} for number, (p, c, _) in enumerate(rows)]
    return [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in rows]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@cache
def _trained(kind):
    specials = ["<s>", "</s>", "<|im_end|>", "<|im_start|>"]
    text = [*sentences(300), "12 345 6789\n\n\n  it's Two, Three!"] * 2
    if kind == "sentencepiece":
        tokenizer = Tokenizer(models.BPE(byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        every_byte = [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=specials + every_byte, show_progress=False)
        tokenizer.train_from_iterator([line.replace("\n", "") for line in text], trainer)
        description = json.loads(tokenizer.to_str())
        description["added_tokens"] = description["added_tokens"][: len(specials)]
        return json.dumps(description)
    tokenizer = Tokenizer(models.BPE())
    steps = [] if kind == "bytes" else [pre_tokenizers.Split(Regex(kind), "isolated")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not steps)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(text, trainer)
    return tokenizer.to_str()


def make_tokenizer(template=CHATML, kind="bytes", bos=False, eos="<|im_end|>"):
    """`kind` is bytes, sentencepiece, or the regular expression that splits words."""
    backend = Tokenizer.from_str(_trained(kind))
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, pad_token=eos, chat_template=template
    )


def make_model(folder, family="llama", tokenizer=None, **changes):
    kind, settings = FAMILIES[family]
    tokenizer = tokenizer or make_tokenizer()
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SHAPE | {"eos_token_id": tokenizer.eos_token_id} | settings | changes)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms and biases that aren't all ones or zeros
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def stock_model(folder, dtype=torch.float32, kind="nf4", device="cpu"):
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    options = {"quantization_config": four_bit} if kind != "none" else {}
    softcaps = AutoConfig.from_pretrained(folder).model_type == "gemma2"  # SDPA ignores the cap
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map={"": device}, attn_implementation="eager" if softcaps else None, **options
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    for name, stack in model.named_parameters():
        if kind != "none" and ".experts." in name:  # transformers leaves them dense
            stack.data = dequantize_4bit(*quantize_4bit(stack.data, compress_statistics=True, quant_type=kind))
    return model


def stock_tuned(folder, adapter, **options):
    return PeftModel.from_pretrained(stock_model(folder, **options), adapter, is_trainable=True).eval()


def random_adapter(folder, destination, **settings):
    """Made by stock PEFT, with a B that isn't zero."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    names = {n.rpartition(".")[2] for n, m in model.named_modules() if type(m).__name__ in ("Linear", "Conv1D")}
    torch.manual_seed(1)
    config = LoraConfig(
        **{"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "target_modules": sorted(names - {"lm_head"})} | settings
    )
    model = get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name or "trainable_tokens" in name:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(destination, save_embedding_layers=False)
    return str(destination)


def gradients(model):
    found = {
        name.removeprefix("base_model.model."): (torch.zeros_like(p) if p.grad is None else p.grad).cpu().clone()
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    model.zero_grad()
    return found


def stock_loss(model, examples, backward=True):
    """The mean over all learned tokens, one example at a time, by transformers' own loss."""
    count, total = sum(example.learned.sum() for example in examples), 0.0
    for example in examples:
        ids = torch.tensor(example.ids[None], device=model.device).long()
        labels = ids.masked_fill(~torch.tensor(example.learned, device=model.device), -100)
        loss = model(input_ids=ids, labels=labels, use_cache=False).loss * example.learned.sum() / count
        if backward:
            loss.backward()
        total += loss.item()
    return total


def examples_of(inspection):
    return [Example(np.array(e["input_ids"], np.int32), np.array(e["learned"], bool)) for e in inspection.examples()]


def forest(seed=0, count=6, longest=40):
    """Examples that share prefixes of all lengths. Two are the same, and one is the start of another."""
    random, sequences = np.random.default_rng(seed), []
    for _ in range(count):
        start = sequences[random.integers(len(sequences))][: random.integers(longest)] if sequences else []
        sequences.append([*start, *random.integers(4, 300, random.integers(3, longest))])
    sequences += [sequences[0], sequences[1][:-1]]
    examples = []
    for ids in sequences:
        learned = random.random(len(ids)) < 0.6
        learned[0], learned[random.integers(1, len(ids))] = False, True
        examples.append(Example(np.array(ids, np.int32), learned, int(random.integers(2**31))))
    return examples


def error(got, expected):
    return float((got.float() - expected.float()).norm() / expected.float().norm())


def worst_error(got, expected):
    assert got.keys() == expected.keys()
    return max(error(got[name], expected[name]) for name in expected)


def overall_error(got, expected):
    return error(*(torch.cat([tensors[name].flatten() for name in expected]) for tensors in (got, expected)))
