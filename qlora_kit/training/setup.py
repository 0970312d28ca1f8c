"""Everything about a run that is known before weights load. `train`, `plan` and `inspect` all start here."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from peft.tuners.tuners_utils import check_target_module_exists

from qlora_kit.adapters.attaching import read_config, trained_ids
from qlora_kit.adapters.targets import targeted_layers
from qlora_kit.backend import Backend
from qlora_kit.config import Config, Lora
from qlora_kit.console import listed
from qlora_kit.data.chat import ChatFormat
from qlora_kit.data.corpus import Batches, load_data
from qlora_kit.engine.memory.budget import STEPS_SAMPLED, Workload
from qlora_kit.errors import UserError
from qlora_kit.hub import Repo, find_repo
from qlora_kit.packing import Group, each_alone
from qlora_kit.runs.directory import Identity, Kept
from qlora_kit.runs.provenance import find_adapter
from qlora_kit.training.objectives import Supervised
from qlora_kit.weights.base import Base


class TrainingSetup:
    def __init__(self, config: Config, backend: Backend, kept: Kept | None = None):
        kept = kept or Kept()
        data, train = config.data, config.train
        self.base = Base(
            find_repo(config.model, kept.commit or config.revision, config.trust_remote_code),
            config.quantization,
            backend,
        )
        self.start = find_adapter(config.lora.init_from, config.trust_remote_code) if config.lora.init_from else None
        if self.start and Path(self.start.name).is_relative_to(Path(config.output_dir).resolve()):
            raise UserError("lora.init_from lies inside output_dir, where the run would replace it. Set another.")
        tokenizer = self.start if self.start and self.start.file("tokenizer_config.json") else self.base.repo
        self.chat = ChatFormat(tokenizer, data.chat_template, data.template_args, data.added_tokens, kept.today)
        lora = self._inherit(config.lora, self.start) if self.start else config.lora
        self.config = config.model_copy(update={"quantization": self.base.quantization, "lora": lora})

        if (data.max_length or 0) > self.base.context and not hasattr(self.base.text_config, "rope_parameters"):
            raise UserError(
                f"data.max_length is {data.max_length:,}, but the model has {self.base.context:,} positions."
            )
        layers = targeted_layers(self.base, lora.target_modules) if not self.start else self._adapted(self.start)
        token_rows = len(self.chat.new_ids) * (1 if self.base.text_config.tie_word_embeddings else 2)
        self.trainable = sum(lora.r * sum(layer.weight.shape) for layer in layers.values())
        self.trainable += token_rows * self.base.text_config.hidden_size

        self.text_window = kept.text_window or self.base.context
        self.train, self.validation = load_data(data, self.chat, self.base.context, train.seed, self.text_window)
        self.objective = Supervised()
        self.batches = Batches(self.train, train.batch_size, train.shuffle, train.seed)
        self.steps = train.max_steps or max(1, math.ceil(round(train.epochs * self.batches.per_epoch, 6)))

    def _adapted(self, start: Repo) -> dict[str, torch.nn.Module]:
        config = read_config(start)
        return {name: module for name, module in self.base.linears.items() if check_target_module_exists(config, name)}

    def _inherit(self, lora: Lora, start: Repo) -> Lora:
        """An adapter's shape is its own. Only its dropout can change."""
        saved = read_config(start)
        targets = [saved.target_modules] if isinstance(saved.target_modules, str) else sorted(saved.target_modules)
        own = {"r": saved.r, "alpha": float(saved.lora_alpha), "rslora": saved.use_rslora, "target_modules": targets}
        for key in ("r", "alpha", "rslora"):
            if key in lora.model_fields_set and getattr(lora, key) != own[key]:
                raise UserError(
                    f"lora.{key} is {getattr(lora, key)}, but the adapter in lora.init_from has {own[key]}."
                )
        if set(self.chat.new_ids) - set(trained_ids(saved)):
            raise UserError("The template or data.added_tokens brings tokens that lora.init_from has no rows for.")
        return lora.model_copy(update=own)

    def groups(self, step: int) -> list[Group]:
        return each_alone(self.batches(step))

    def workload(self) -> Workload:
        corpus = max(filter(None, (self.train, self.validation)), key=lambda corpus: corpus.items["longest"].max())
        longest = int(corpus.items["longest"].argmax())
        return Workload(
            base=self.base,
            settings=self.config.train,
            trainable=self.trainable,
            has_dropout=bool(self.config.lora.dropout),
            steps=self.steps,
            groups=self.groups,
            tokens=float(self.train.items["tokens"].sum()) * self.steps / self.batches.per_epoch,
            longest=int(corpus.items["longest"][longest]),
            where_longest="{}, row {}".format(*corpus.where(longest)),
            meets_longest_late=self.steps >= self.batches.per_epoch or self.steps > STEPS_SAMPLED,
        )

    def identity(self) -> Identity:
        contents = {
            "base model": self.base.fingerprint,
            "training data, tokenizer or template": self.train.fingerprint,
            "validation data": self.validation.fingerprint if self.validation else None,
        }
        repo = self.base.repo
        return Identity(
            self.config, repo.name, repo.revision, contents, self.steps, self.chat.template.today, self.text_window
        )

    @property
    def left_out(self) -> list[dict[str, object]]:
        return self.train.left_out + (self.validation.left_out if self.validation else [])

    def columns(self) -> str:
        used, unused = self.train.columns
        return listed(used) + (f"; not used: {listed(unused)}" if unused else "")

    def counts(self) -> dict[str, int]:
        digests = self.train.items["digest"]
        originals = np.unique(self.train.items[["store", "record"]], return_index=True)[1]  # mixing repeats items
        return {
            "duplicates": len(originals) - len(np.unique(digests)),
            "also in eval": int(np.isin(self.validation.items["digest"], digests).sum()) if self.validation else 0,
            "rejected answers, which are not learned": sum(store.rejected for store in self.train.stores),
            **Counter(str(row["reason"]) for row in self.left_out),
        }
