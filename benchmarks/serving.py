"""Export and generation, beside stock PEFT: `python benchmarks/serving.py`."""

import argparse
import tempfile
import time
from typing import Any

from measure import measure

PROMPT, TOKENS = "Write a long story about a ferry.", 32


def make_run(model: str, folder: str) -> None:
    import qlora_kit

    rows = [{"prompt": "Hello", "completion": "Hi"}]
    qlora_kit.train({"model": model, "output_dir": folder, "data": {"train": rows}, "train": {"samples": 0}})


def stock(model: str, run: str) -> Any:
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    from qlora_kit.backend import backend_of

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = backend_of(device).default_dtype("llama")
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, quantization_config=nf4, device_map={"": device})
    return PeftModel.from_pretrained(base, f"{run}/adapter")


def peft_export(model: str, run: str) -> None:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained(
        model, dtype="bfloat16", device_map={"": "cpu"}, quantization_config=nf4
    )
    with tempfile.TemporaryDirectory() as folder:
        merged = PeftModel.from_pretrained(base.dequantize(), f"{run}/adapter").merge_and_unload()
        merged.save_pretrained(folder, save_original_format=False)


def kit_export(run: str, check: bool) -> float | None:
    import qlora_kit

    with tempfile.TemporaryDirectory() as folder:
        return qlora_kit.export(run, folder, check=check).kl


def peft_generate(model: str, run: str) -> float:
    from transformers import AutoTokenizer

    tuned, messages = stock(model, run), [{"role": "user", "content": PROMPT}]
    prompt = AutoTokenizer.from_pretrained(model).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    start = time.monotonic()
    ids = tuned.generate(**prompt.to(tuned.device), max_new_tokens=TOKENS, do_sample=False)
    return (ids.shape[1] - prompt["input_ids"].shape[1]) / (time.monotonic() - start)


def kit_generate(run: str) -> float:
    import qlora_kit

    model = qlora_kit.load(run)
    start = time.monotonic()
    answer = qlora_kit.chat(model, PROMPT, max_new_tokens=TOKENS)
    return len(model.chat.encoder.after(None, answer)) / (time.monotonic() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as run:
        measure(make_run, model, run)
        for name, function, *arguments in [
            ("export and read back (KL): kit", kit_export, run, True),
            ("export: PEFT", peft_export, model, run),
            ("export without the check: kit", kit_export, run, False),
            ("generate (tokens/s): kit", kit_generate, run),
            ("generate (tokens/s): PEFT", peft_generate, model, run),
        ]:
            done = measure(function, *arguments)
            print(
                f"{name:34}{done.seconds:7.1f} s{done.peak_gib:7.2f} GiB {f'{done.result:.3g}' if done.result else ''}",
                flush=True,
            )


if __name__ == "__main__":
    main()
