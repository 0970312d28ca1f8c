"""Fast QLoRA fine-tuning. Each command of `qlora-kit` is a function here."""

from qlora_kit import process
from qlora_kit.api import chat, compare, eval, export, init, inspect, load, plan, predict, train
from qlora_kit.config import Config, load_config
from qlora_kit.errors import UserError

__all__ = [
    "Config",
    "UserError",
    "chat",
    "compare",
    "eval",
    "export",
    "init",
    "inspect",
    "load",
    "load_config",
    "plan",
    "predict",
    "train",
]

process.prepare()
