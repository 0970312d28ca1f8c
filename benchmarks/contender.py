"""One contender on one workload, in a process of its own: `python contender.py FOLDER NAME`.

Each appends a line to FOLDER/NAME/metrics.jsonl as a step ends, and writes its peak memory when it is done. The peers
get the kit's examples already tokenized, in the same order, and start from the same adapter.
"""

import json
import resource
import sys
import time
from copy import deepcopy
from pathlib import Path
from typing import Any

# TRL's settings. `micro` is the examples per forward pass; None is the whole step, as far as TRL's default of 8.
SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {"micro": None},
    "leanest": {"micro": 1},
    "micro1": {"micro": 1, "gradient_checkpointing": False},
    "micro2": {"micro": 2, "gradient_checkpointing": False},
    "micro4": {"micro": 4, "gradient_checkpointing": False},
    "micro8": {"micro": 8, "gradient_checkpointing": False},
    "micro1-nll": {"micro": 1, "gradient_checkpointing": False, "loss_type": "nll"},
    "flat2": {"micro": 2, "gradient_checkpointing": False, "padding_free": True},
    "flat4": {"micro": 4, "gradient_checkpointing": False, "padding_free": True},
    "flat": {"micro": 64, "gradient_checkpointing": False, "padding_free": True},
}


def prepare(folder: Path, config: dict[str, Any]) -> None:
    """Write the examples and the starting adapter, and count the arithmetic that the kit really does."""
    import torch

    import qlora_kit
    from qlora_kit.adapters.attaching import new_adapter
    from qlora_kit.packing import build_pack, examples_in
    from qlora_kit.ranks import own_backend
    from qlora_kit.training.setup import TrainingSetup

    device = own_backend().device
    setup = TrainingSetup(qlora_kit.load_config(config), own_backend())
    shape = setup.base.text_config
    weights = sum(module.weight.numel() for module in setup.base.linears.values())
    weights += sum(stack[0].numel() * setup.base.active_experts for stack in setup.base.stacks.values())
    attention = sum(m.in_features for name, m in setup.base.linears.items() if name.endswith(".o_proj"))
    steps = []
    with (folder / "examples.jsonl").open("w") as file:
        for groups in map(setup.groups, range(1, setup.steps + 1)):
            examples = examples_in(groups)
            for example in examples:
                labels = [
                    id_ if learned else -100 for id_, learned in zip(example.ids.tolist(), example.learned, strict=True)
                ]
                file.write(json.dumps({"input_ids": example.ids.tolist(), "labels": labels}) + "\n")
            pack = build_pack(examples)
            # Frozen products run forward and for the input's gradient; adapters and attention run three times.
            flops = len(pack) * (4 * weights + 6 * setup.trainable) + 12 * attention * int(pack.positions.sum())
            flops += len(pack.rows) * 4 * shape.vocab_size * shape.hidden_size
            if setup.config.train.objective == "dpo":  # the reference's forward pass, near enough
                flops *= 1.5
            needed = sum(len(example.inputs) for example in examples)
            steps.append(
                {"tokens": sum(len(e.ids) for e in examples), "rows": len(pack), "unshared": needed, "flops": flops}
            )

    torch.manual_seed(0)
    adapted = new_adapter(deepcopy(setup.base.skeleton), setup.base, setup.config.lora, [], seed=0)
    for name, parameter in list(adapted.named_parameters()):
        if parameter.requires_grad:
            value = torch.zeros(parameter.shape)
            value = torch.nn.init.kaiming_uniform_(value, 5**0.5) if "lora_A" in name else value
            adapted.get_submodule(name.removesuffix(".weight")).weight = torch.nn.Parameter(value)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)

    dtype = setup.base.dtype
    a = torch.randn((8192 if device.type == "cuda" else 1536,) * 2, dtype=dtype, device=device)
    out, best = torch.empty_like(a), 0.0
    for _ in range(12):
        start = time.perf_counter()
        torch.mm(a, a, out=out)[0, 0].item()
        best = max(best, 2 * len(a) ** 3 / (time.perf_counter() - start))
    (folder / "work.json").write_text(json.dumps({"steps": steps, "limit": best, "dtype": str(dtype).split(".")[1]}))


def kit(folder: Path, output: Path, config: dict[str, Any], overrides: list[str]) -> None:
    import qlora_kit

    qlora_kit.train(config, f"output_dir={output}", f"lora.init_from={folder / 'adapter'}", *overrides)


def _sft(rows: list[dict[str, list[int]]]) -> tuple[Any, Any, Any]:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    return SFTConfig, SFTTrainer, Dataset.from_list(rows)


def _dpo(rows: list[dict[str, list[int]]]) -> tuple[Any, Any, Any]:
    """The rows are a chosen answer and a rejected one in turn."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class OnTokens(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    pairs = []
    for chosen, rejected in zip(rows[::2], rows[1::2], strict=True):
        end = next(place for place, label in enumerate(chosen["labels"]) if label != -100)
        good, bad = chosen["input_ids"], rejected["input_ids"]
        pairs.append({"prompt_ids": good[:end], "chosen_ids": good[end:], "rejected_ids": bad[end:]})
    return DPOConfig, OnTokens, Dataset.from_list(pairs)


def peer(folder: Path, output: Path, config: dict[str, Any], library: str, setting: str) -> None:
    if library == "unsloth":
        from unsloth import FastLanguageModel  # it must come before transformers
    import torch
    from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback

    train, settings, rank = config["train"], dict(SETTINGS[setting]), config["lora"]["r"]
    dtype = getattr(torch, json.loads((folder / "work.json").read_text())["dtype"])
    rows = [json.loads(line) for line in (folder / "examples.jsonl").read_text().splitlines()]
    if library == "unsloth":
        longest = max(len(row["input_ids"]) for row in rows)
        model, tokenizer = FastLanguageModel.from_pretrained(config["model"], longest, dtype, load_in_4bit=True)
        recompute = settings.get("gradient_checkpointing", "unsloth")
        model = FastLanguageModel.get_peft_model(model, rank, lora_alpha=2 * rank, use_gradient_checkpointing=recompute)
        set_peft_model_state_dict(model, load_peft_weights(str(folder / "adapter")))
        settings["micro"] = settings["micro"] or 2  # as in its guides
    else:
        four_bit = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        model = AutoModelForCausalLM.from_pretrained(
            config["model"],
            dtype=dtype,
            quantization_config=BitsAndBytesConfig(load_in_4bit=True, **four_bit),
            device_map={"": 0 if torch.cuda.is_available() else "cpu"},
        )
        model = PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)
        tokenizer = AutoTokenizer.from_pretrained(config["model"])

    class Log(TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
            if "loss" in logs:
                with (output / "metrics.jsonl").open("a") as file:
                    file.write(json.dumps({"loss": float(logs["loss"]), "elapsed": time.monotonic()}) + "\n")

    micro = min(settings.pop("micro") or 8, train["batch_size"])
    config_class, trainer_class, data = _dpo(rows) if train.get("objective") == "dpo" else _sft(rows)
    arguments = config_class(
        output_dir=str(output),
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=train["batch_size"] // micro,
        max_steps=train["max_steps"],
        learning_rate=train["learning_rate"],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",  # the default of transformers, which Unsloth would change
        train_sampling_strategy="sequential",
        max_length=None,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    trainer = trainer_class(model, args=arguments, train_dataset=data, processing_class=tokenizer, callbacks=[Log()])
    # TRL rounds the adapters of a 4-bit model to bfloat16, even to compute in float32.
    for parameter in model.parameters():
        if parameter.requires_grad and dtype == torch.float32:
            parameter.data = parameter.data.float()
    trainer.train()
    model.save_pretrained(output / "adapter")


def main(folder: Path, name: str) -> None:
    config, output = json.loads((folder / "config.json").read_text()), folder / name
    library, _, setting = name.partition(":")
    if library == "prepare":
        return prepare(folder, config)
    output.mkdir(exist_ok=True)
    if library == "kit-compiled":  # what a long run does, though this one is too short to repay it
        from qlora_kit.engine import graphs
        from qlora_kit.engine.memory import budget

        budget.COMPILE_FROM = graphs.FEWEST_USES = 0
    if library.startswith("kit"):
        kit(folder, output, config, setting.split(",") if setting else [])
    else:
        peer(folder, output, config, library, setting)
    import torch

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    (output / "peak").write_text(str(torch.cuda.max_memory_reserved() if torch.cuda.is_available() else resident))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
