"""The command line: argument parsing and printing, around the functions in `api`."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence

from qlora_kit import api
from qlora_kit.errors import UserError

Arguments = argparse.Namespace


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser, verbs = _parser()
    # Only a parser without subcommands can take options between its positional arguments.
    args = verbs[words[0]].parse_intermixed_args(words[1:]) if words and words[0] in verbs else parser.parse_args(words)
    try:
        args.run(args)
        sys.stdout.flush()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _train(args: Arguments) -> None:
    run = api.train(args.config, *args.overrides, restart=args.restart)
    if os.environ.get("RANK", "0") == "0":
        print(run)


def _inspect(args: Arguments) -> None:
    inspection = api.inspect(args.config, *args.overrides)
    if args.json:
        for example in inspection.examples():
            print(json.dumps(example))
    else:
        print(inspection.text(colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))


def _plan(args: Arguments) -> None:
    report = api.plan(args.config, *args.overrides, device=args.device, processes=args.processes)
    print(json.dumps(report.to_json()) if args.json else report)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not '{text}'")
    return int(text)


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser("qlora-kit", description="Fast QLoRA fine-tuning.")
    verbs = parser.add_subparsers(required=True, metavar="COMMAND")

    def verb(
        name: str, run: Callable[[Arguments], None], text: str, prints_json: bool = False
    ) -> argparse.ArgumentParser:
        sub = verbs.add_parser(name, help=text, description=text)
        sub.set_defaults(run=run)
        if prints_json:
            sub.add_argument("--json", action="store_true", help="print the result as JSON")
        return sub

    train = verb("train", _train, "fine-tune a model, or resume doing so")
    inspect = verb("inspect", _inspect, "show what will be learned; loads no weights", prints_json=True)
    plan = verb("plan", _plan, "show whether a job fits in memory; loads no weights", prints_json=True)
    for sub in (train, inspect, plan):
        sub.add_argument("config", help="a YAML file")
        sub.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as train.max_steps=10")
    train.add_argument("--restart", action="store_true", help="replace the run in output_dir with a new one")
    plan.add_argument("--device", choices=["cpu", "cuda"], help="plan for this one, even if it isn't here")
    plan.add_argument("--processes", type=_count, default=1, help="the number of GPUs")
    return parser, dict(verbs.choices)
