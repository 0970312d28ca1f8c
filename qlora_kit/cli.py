"""The command line: each command's arguments are those of the function in `api` with its name."""

import argparse
import atexit
import io
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from qlora_kit import api
from qlora_kit.arguments import FORMATS, ONTO
from qlora_kit.config import ComputeDtype, QuantizationType
from qlora_kit.console import is_first_process
from qlora_kit.errors import UserError

MODEL = "a run folder, a checkpoint, a PEFT adapter, a model folder, a GGUF file or a hub id"


def run(*first_words: str) -> None:
    """`main` as a whole process. Python would spend two seconds taking the libraries apart, so it leaves before."""
    status = None

    @atexit.register  # the first to be registered, and so the last to be called
    def leave() -> None:
        if status is not None:
            sys.stderr.flush()
            os._exit(status)

    status = main([*first_words, *sys.argv[1:]])
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a locale may lack the data's characters
    parser, verbs = _parser()
    if not words or words[0] not in verbs:
        parser.parse_args(words)  # prints the help or the mistake, and exits
    options = vars(verbs[words[0]].parse_intermixed_args(words[1:]))
    as_json = options.pop("json", False)
    positional = [options.pop("config"), *options.pop("overrides")] if "config" in options else []
    try:
        result = getattr(api, words[0])(*positional, **options)
        if is_first_process():
            _show(words[0], result, as_json)
        sys.stdout.flush()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _show(verb: str, result: Any, as_json: bool) -> None:
    if verb == "inspect" and as_json:
        for example in result.examples():
            print(json.dumps(example))
    elif verb == "inspect":
        print(result.text(colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))
    elif verb == "init":
        move = "" if result.parent == Path() else f"cd {result.parent} && "
        print(f"Wrote {result} and its data. Next:\n  {move}qlora-kit train {result.name}")
    elif verb != "chat":  # its answer was streamed
        print(json.dumps(result.to_json()) if as_json else result)


def _columns(text: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in re.split(r",(?=\s*\w+=)", text)]  # a template may hold commas
    if not all(equals for _, equals, _ in pairs):
        raise argparse.ArgumentTypeError("write it like prompt=text,completion=category")
    return {field.strip(): name for field, _, name in pairs}


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser("qlora-kit", description="Fast QLoRA fine-tuning.")
    verbs = parser.add_subparsers(required=True, metavar="COMMAND")
    init, train, inspect, plan, eval_, predict, compare, chat, export = (
        verbs.add_parser(name, help=text, description=text, argument_default=argparse.SUPPRESS)
        for name, text in {
            "init": "write a starter config and its sample data",
            "train": "fine-tune a model, or resume doing so",
            "inspect": "show what will be learned; loads no weights",
            "plan": "show whether a job fits in memory; loads no weights",
            "eval": "score a model, and its base beside it",
            "predict": "write a model's answer to each row of a file",
            "compare": "measure how far one model's predictions are from another's",
            "chat": "talk to a model",
            "export": "write a run as one standalone model, or as an adapter to publish",
        }.items()
    )
    init.add_argument("folder", nargs="?", default=".")
    for sub in (train, inspect, plan):
        sub.add_argument("config", help="a YAML file")
        sub.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as train.max_steps=10")
    train.add_argument("--restart", action="store_true", help="move the run in output_dir aside, and start a new one")
    plan.add_argument("--device", choices=["cpu", "cuda"], help="plan for this one, even if it isn't here")
    plan.add_argument("--processes", type=int, metavar="N", help="the number of GPUs")

    eval_.add_argument("model", nargs="+", help=f"{MODEL}; or several, to compare with the first")
    eval_.add_argument("--metric", help="exact, json, number, tool or FILE.py:FUNCTION; default: what fits the answers")
    eval_.add_argument("--max-new-tokens", type=int, metavar="N", help="default: twice the longest answer, or 64")
    eval_.add_argument(
        "--tasks", required=True, help="files and harness tasks, with commas; `qlora` is the paper's five"
    )
    eval_.add_argument(
        "--shots", type=int, metavar="N", help="solved examples before each question; default: the task's own"
    )
    eval_.add_argument("--no-base", dest="with_base", action="store_false", help="score only the tuned model")
    predict.add_argument("model", help=MODEL)
    predict.add_argument(
        "--data", required=True, help="a file in any shape that training takes, with or without answers"
    )
    predict.add_argument("--out", required=True, help="a .jsonl or .csv file; run the command again to resume")
    compare.add_argument("first", help=MODEL)
    compare.add_argument("second", help="another; --quantization applies to this one")
    compare.add_argument("--data", required=True, help="a file in any shape that training takes")
    chat.add_argument("model", help=MODEL)
    chat.add_argument("--prompt", help="answer this and exit")
    chat.add_argument("--tools", metavar="FILE", help="a JSON list of function schemas; default: those of training")
    chat.set_defaults(stream=True)
    export.add_argument("run", help="a run, a checkpoint or an adapter")
    export.add_argument("destination", help="a new folder; for GGUF, also a file name that ends in .gguf")
    export.add_argument("--format", choices=FORMATS, help="default: merged")
    export.add_argument("--gguf-type", metavar="TYPE", help="Q8_0 (default), BF16, Q4_0, or a K-quant such as Q4_K_M")
    export.add_argument("--onto", choices=ONTO, help="the weights to merge into; default: dequantized, as trained")
    export.add_argument("--data", help="to calibrate an export below 8 bits; default: the run's training data")
    export.add_argument("--no-check", dest="check", action="store_false", help="don't read the export back")

    for sub in (predict, chat):
        sub.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 512")
        sub.add_argument("--temperature", type=float, help="default: 0, which is greedy")
        sub.add_argument("--seed", type=int, help="of the samples, at a temperature above 0")
    for sub in (eval_, predict, compare):
        sub.add_argument("--limit", type=int, metavar="N", help="use only the first N examples")
    for sub in (eval_, compare, export):
        sub.add_argument("--ignore", metavar="A,B", help="as data.ignore: columns to leave out")
    for sub in (eval_, predict, compare, export):
        sub.add_argument("--columns", type=_columns, help="as data.columns: prompt=text,completion=category")
        sub.add_argument("--encoding", help="of the file, such as cp1252; default: UTF-8")
    for sub in (eval_, predict, compare, chat):
        sub.add_argument("--system", help="default: the system prompt used in training")
        sub.add_argument("--quantization", choices=get_args(QuantizationType), help="default: as trained or stored")
        sub.add_argument("--dtype", choices=get_args(ComputeDtype), help="to compute in")
    for sub in (eval_, predict, chat):
        sub.add_argument("--fp8-kernels", action="store_true", help="use transformers' optimized FP8 inference")
    for sub in (eval_, predict, compare, chat, export):
        sub.add_argument("--base", metavar="PATH", help="where an adapter's base model is now")
        sub.add_argument("--trust-remote-code", action="store_true", help="let the model's repository run its code")
    for sub in (inspect, plan, eval_, compare):
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser, dict(verbs.choices)
