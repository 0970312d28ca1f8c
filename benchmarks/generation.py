"""`predict` against transformers' batched generation, on one 4-bit run: `python benchmarks/generation.py DATA`.

Each contender has a process of its own. Its time leaves out imports and loading, and counts all that follows.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from measure import measure
from serving import stock
from shapes import SHAPES, write_for_text
from training import banking77, find

MOST_TOKENS = {"gsm8k": 256, "banking77": 24}


def make_run(model: str, data: dict[str, Any], steps: int, folder: Path) -> None:
    """Trained enough that its answers end as a tuned model's do."""
    import qlora_kit

    train = {"max_steps": steps, "batch_size": 8, "learning_rate": 1e-3, "samples": 0}
    qlora_kit.train({"model": model, "output_dir": folder, "data": data, "train": train})


def kit(run: Path, prompts: list[str], most: int) -> tuple[float, list[str]]:
    import qlora_kit

    model = qlora_kit.load(run)
    start = time.monotonic()
    rows = qlora_kit.predict(model, prompts, max_new_tokens=most)
    return time.monotonic() - start, [row["prediction"] for row in rows]


def peer(model: str, run: Path, prompts: list[str], most: int, how: str) -> tuple[float, list[str]]:
    """`how` is `plain` or `continuous`, with the batch's size; `merged-` before it decompresses the weights once."""
    import torch
    from peft import PeftModel
    from transformers import AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

    kind, _, size = how.removeprefix("merged-").partition(":")
    tuned, tokenizer = stock(model, str(run)), AutoTokenizer.from_pretrained(run / "adapter", padding_side="left")
    start = time.monotonic()
    if how.startswith("merged-"):
        dense = tuned.unload().dequantize().to(tuned.dtype)
        tuned = PeftModel.from_pretrained(dense, run / "adapter").merge_and_unload()
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    every = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    config = GenerationConfig(max_new_tokens=most, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    answers: dict[int, Any] = {}
    if kind == "continuous":
        limits = ContinuousBatchingConfig(max_batch_tokens=int(size), max_memory_percent=0.3)
        results = tuned.generate_batch(every, config, continuous_batching_config=limits, progress_bar=False)
        answers = dict(enumerate(result.generated_tokens for result in results.values()))
    else:
        order = sorted(range(len(every)), key=lambda index: len(every[index]))
        for batch in torch.tensor(order).split(int(size)):
            given = tokenizer.pad({"input_ids": [every[index] for index in batch]}, return_tensors="pt")
            ids = tuned.generate(**given.to(tuned.device), generation_config=config)
            answers |= zip(batch.tolist(), ids[:, given["input_ids"].shape[1] :], strict=True)
    texts = [tokenizer.decode(answers[index], skip_special_tokens=True) for index in range(len(every))]
    return time.monotonic() - start, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a shape in shapes.py")
    parser.add_argument("--workloads", nargs="+", choices=MOST_TOKENS, default=list(MOST_TOKENS))
    parser.add_argument("--rows", type=int, nargs="+", default=[128])
    parser.add_argument("--peers", nargs="*", default=["plain:64", "merged-plain:64", "merged-continuous:256"])
    parser.add_argument("--steps", type=int, default=10, help="of training")
    parser.add_argument("--keep", type=Path, help="a folder in which the runs stay for the next time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        if args.model in SHAPES:
            args.model = measure(write_for_text, args.model, folder / "model").result
        for name in args.workloads:
            is_gsm8k, run, most = name == "gsm8k", folder / name, MOST_TOKENS[name]
            data = (
                {"train": str(find(args.data, "gsm8k_train.jsonl"))}
                if is_gsm8k
                else banking77(args.data, "train", folder)
            )
            measure(make_run, args.model, data, args.steps, run)
            rows = list(map(json.loads, Path(data["train"]).read_text().splitlines()))
            for count in args.rows:
                prompts = [row["question" if is_gsm8k else "prompt"] for row in rows[-count:]]
                ours = measure(kit, run, prompts, most)
                print(
                    f"{name}, {len(prompts):,} rows\n{'kit':26}{ours.result[0]:7.1f} s{ours.peak_gib:6.2f} GiB",
                    flush=True,
                )
                for how in args.peers:
                    theirs = measure(peer, args.model, run, prompts, most, how)
                    seconds, same = theirs.result[0], sum(map(str.__eq__, theirs.result[1], ours.result[1]))
                    figures = f"{seconds:7.1f} s{theirs.peak_gib:6.2f} GiB{seconds / ours.result[0]:6.1f}x"
                    print(f"{how:26}{figures}, {same} answers the same", flush=True)


if __name__ == "__main__":
    main()
