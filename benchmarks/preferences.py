"""Preference training on real pairs: `python benchmarks/preferences.py DATA race`, or `rates`.

`race` runs DPO in the kit and in TRL, with the reference pass inside the timed steps. `rates` tries learning rates.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

from measure import measure
from race import Race, settings
from training import find

HELD_OUT = 110
PAIRS_IN_STEP = 8
FEWEST_JUDGED = 10  # steps


def split(data: Path, folder: Path, context_words: int) -> tuple[str, str]:
    """Files to train on and to judge by. A context is a stretch of text, different for each pair, before its prompt."""
    rows = json.loads(find(data, "polite_preferences.json").read_text())
    rows = [row for row in rows if row["chosen"] != row["rejected"]]
    random.Random(0).shuffle(rows)
    words = find(data, "wikitext2_test.txt").read_text().replace("<unk>", "").split()
    lines = []
    for number, row in enumerate(rows):
        context = " ".join(words[number * 200 :][:context_words])
        prompt = "\n\n".join(filter(None, [context, row["instruction"], row["input"]]))
        lines.append(json.dumps({"prompt": prompt, "chosen": row["chosen"], "rejected": row["rejected"]}) + "\n")
    (folder / "train.jsonl").write_text("".join(lines[HELD_OUT:]))
    (folder / "test.jsonl").write_text("".join(lines[:HELD_OUT]))
    return str(folder / "train.jsonl"), str(folder / "test.jsonl")


def judge(adapter: Path, test: str) -> str:
    """The share of pairs whose margin has grown, which is DPO's accuracy; and what became of the chosen answers."""
    import numpy as np

    import qlora_kit

    result = qlora_kit.eval(adapter, [test], quantization="nf4")
    tuned, base = (np.array([e["loglikelihoods"] for e in r["test"].examples]) for r in (result.tuned, result.base))
    chosen, rejected = (tuned - base).T
    return (
        f"accuracy {np.mean(chosen > rejected):.1%}, chosen likelier than rejected {result.results['test']['acc']:.1%}"
        f", change in log-probability {chosen.mean():+.1f} chosen and {rejected.mean():+.1f} rejected"
    )


def train_and_judge(config: dict[str, Any], test: str) -> str:
    import qlora_kit

    return judge(qlora_kit.train(config).path, test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("what", choices=["race", "rates"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=PAIRS_IN_STEP)
    parser.add_argument("--long", action="store_true", help="prompts of about 1,000 tokens")
    parser.add_argument("--contenders", nargs="+", default=["kit", "trl:micro4", "trl:defaults"])
    parser.add_argument("--objectives", nargs="+", default=["dpo", "kto", "orpo"])
    parser.add_argument("--rates", nargs="+", type=float, default=[2e-5, 1e-4, 5e-4])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        train, test = split(args.data, folder, 760 if args.long else 0)
        if args.what == "race":
            config = settings(args.model, {"train": train}, args.batch, args.steps, 16, objective="dpo")
            config["train"]["learning_rate"] = 1e-4
            race = Race(f"DPO, {args.model}, {args.steps} steps of {args.batch} pairs", folder, config)
            for name in args.contenders:
                if race.run(name) and args.steps >= FEWEST_JUDGED:
                    print("   ", measure(judge, folder / name / "adapter", test).result, flush=True)
            return
        for objective in args.objectives:
            for rate in args.rates:
                own = {"objective": objective, "learning_rate": rate, "batch_size": args.batch, "max_steps": args.steps}
                config = {"model": args.model, "data": {"train": train}, "train": {**own, "samples": 0}}
                config["output_dir"] = str(folder / f"{objective}-{rate}")
                print(f"{objective} at {rate:g}: {measure(train_and_judge, config, test).result}", flush=True)


if __name__ == "__main__":
    main()
