"""Every causal and image-text family of the installed transformers, at tiny size: `python tests/sweep.py [FAMILY ...]`.

Each that stock PEFT can train is trained by the kit, in float32. Its loss and gradients on a pack with shared prefixes,
its adapter and its merged export are compared with stock transformers and PEFT. The status is 1 if any crashes or
differs.
"""

import argparse
import io
import multiprocessing
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path

import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict

import qlora_kit
from qlora_kit.engine.generation.answers import Answer, Rule

import families
import tiny
from driving import our_gradients, prepared, weights

FAULTS = ("crashes", "wrong")


class Wrong(AssertionError):
    pass


class NoReference(Exception):
    pass


def stock_model(folder, kind):
    return getattr(transformers, families.CLASSES[kind]).from_pretrained(folder, dtype=torch.float32).eval()


def stock_loss(model, examples, backward=False):
    """One example at a time, from the logits: a few families' own loss doesn't shift its labels."""
    count, total = sum(len(example.targets) for example in examples), 0.0
    for example in examples:
        ids = torch.tensor(example.ids).long()
        with torch.set_grad_enabled(backward):
            logits = model(input_ids=ids[None], use_cache=False).logits[0, example.targets - 1]
            loss = torch.nn.functional.cross_entropy(logits, ids[example.targets], reduction="sum") / count
        if backward:
            loss.backward()
        total += loss.item()
    return total


def check(what, error, tolerance):
    if not error <= tolerance:
        raise Wrong(f"{what} differs by {error:.1e}")


def config_for(model, folder):
    return {
        "model": model,
        "output_dir": folder / "run",
        "quantization": {"compute_dtype": "float32"},
        "lora": {"r": 4, "alpha": 8},
        "data": {"train": tiny.pairs(8)},
        "train": {"batch_size": 4, "learning_rate": 5e-3, "warmup": 0, "samples": 0},
    }


def stock_tuned(kind, model, run):
    """With a remark."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stock = PeftModel.from_pretrained(stock_model(model, kind), run.path / "adapter", is_trainable=True).eval()
    if not any("missing adapter keys" in str(warning.message) for warning in caught):
        return stock, ""
    saved = weights(run)
    for name, tensor in get_peft_model_state_dict(stock, save_embedding_layers=False).items():
        tensor.copy_(saved[name])
    return stock, "; stock PEFT loses some of its own keys when it loads them"


def compare_with_stock(kind, model, run, tolerance, recomputing=None):
    """On the unrounded weights, so that the reference has nothing of ours. Returns the path's description."""
    examples, engine = tiny.forest(longest=50), prepared(run, quantization="none")
    loss, gradients = our_gradients(engine, examples, recomputing)
    stock, remark = stock_tuned(kind, model, run)
    check("the loss", abs(loss / stock_loss(stock, examples, backward=True) - 1), tolerance)
    expected = {name: gradient for name, gradient in tiny.gradients(stock).items() if engine.base.is_text(name)}
    least = 0.05 * torch.stack([gradient.norm() for gradient in expected.values()]).median()  # or it is only rounding
    if gradients.keys() != expected.keys():
        raise Wrong("the adapter has other layers in stock PEFT")
    for name, gradient in expected.items():
        check(f"the gradient of {name}", (gradients[name] - gradient).norm() / max(gradient.norm(), least), tolerance)
    try:
        if not recomputing:
            compare_answers(engine, stock)
    except NoReference:
        remark += "; stock `generate` fails at this size"
    return f"{engine.paths}{remark}"


def compare_answers(engine, stock, seed=0):
    """Greedy ones, written together, against stock's of one prompt at a time."""
    stops = [*range(2, 400, 20), *range(400, 448)]  # with the placeholders of images, which stock reads as padding
    answers = [Answer([5, 6, 7, *e.ids.tolist()], 3 + place) for place, e in enumerate(tiny.forest(int(seed)))]
    stock.generation_config.forced_eos_token_id = None

    def in_stock(answer):
        ids = torch.tensor([answer.prompt], device=stock.device)
        options = {"max_new_tokens": answer.most_tokens, "eos_token_id": stops, "pad_token_id": 2, "do_sample": False}
        written = stock.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        *body, last = written[0, ids.shape[1] :].tolist()
        return (body, False) if last in stops else ([*body, last], True)

    try:
        expected = list(map(in_stock, answers))
    except Exception as error:
        raise NoReference from error
    engine.generate(answers, Rule(stops))
    for answer, wanted in zip(answers, expected, strict=True):
        if (answer.ids, answer.is_cut) != wanted:
            ids = torch.tensor([answer.so_far], device=stock.device)
            likeliest = stock(input_ids=ids, use_cache=False).logits[0, len(answer.prompt) - 1 :].argmax(-1).tolist()
            if likeliest[:-1] == answer.ids and (answer.is_cut or likeliest[-1] in stops):
                raise NoReference  # its `generate` differs from its own forward pass
            raise Wrong(f"an answer is {answer.ids}, and in stock {wanted[0]}")


@torch.no_grad()
def compare_export(kind, model, run, folder):
    """Some tiny models feel even a rounding to 16 bits, so stock PEFT's merged model is rounded alike."""

    def logits(model):
        return model(input_ids=torch.arange(4, 300, 7)[None], use_cache=False).logits[0].clamp(min=-100)

    def exported(onto):
        return logits(stock_model(qlora_kit.export(run, folder / onto, onto=onto, check=False).path, kind))

    def distance(got, expected):
        """Of the closer tokens, since the last bit may send one to another expert, and upset those after it."""
        return ((got - expected).norm(dim=1) / expected.norm(dim=1)).quantile(0.25)

    stock = stock_tuned(kind, model, run)[0].merge_and_unload()
    for parameter in (parameter for parameter in stock.parameters() if parameter.dim() > 1):
        parameter.copy_(parameter.bfloat16())
    original, trained = exported("original"), logits(qlora_kit.load(run, dtype="float32").model)
    check("the export onto the original weights", distance(original, logits(stock)), 2e-3)
    check("the merged export", distance(exported("dequantized"), trained), distance(original, trained) / 4)


def try_family(kind):
    """Its outcome, and a remark."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with tempfile.TemporaryDirectory() as name, redirect_stderr(io.StringIO()):
        folder = Path(name)
        try:
            model = families.make_model(folder / "model", kind)
        except Exception as error:
            return "not built at tiny size", _first_line(error)
        try:
            is_trainable = stock_loss(stock_model(model, kind), tiny.forest(), backward=True) > 0
        except Exception:
            is_trainable = False
        try:
            run = qlora_kit.train(config_for(model, folder))
            path = compare_with_stock(kind, model, run, tolerance=3e-4)  # sharp attention leaves 1e-4 of rounding
            try:
                compare_export(kind, model, run, folder)
            except qlora_kit.UserError as error:
                path += f"; no export: {error}"
        except qlora_kit.UserError as error:
            return "refused" if is_trainable else "refused, and fails in stock transformers", _first_line(error)
        except Wrong as error:
            return "wrong", str(error)
        except Exception as error:
            ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "qlora_kit" in frame.filename]
            return "crashes", "".join(f"{Path(f.filename).name}:{f.lineno}: " for f in ours[-1:]) + _first_line(error)
    name, _, remark = path.partition("; ")
    return {"stock": "one at a time"}.get(name, name), remark


def _first_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=sorted(families.CLASSES))
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    outcomes = defaultdict(list)
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("fork")) as pool:
        for kind, (outcome, remark) in zip(args.families, pool.map(try_family, args.families), strict=True):
            print(f"{kind:28}{outcome:14} {remark}", flush=True)
            outcomes[outcome].append(kind)
    print(f"\ntransformers {transformers.__version__}")
    for outcome, kinds in sorted(outcomes.items(), key=lambda item: -len(item[1])):
        print(f"{len(kinds):4} {outcome}")
    return any(fault in outcomes for fault in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
