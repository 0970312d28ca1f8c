"""Everything about a run that is known before weights load. `train`, `plan` and `inspect` all start here."""

__lazy_modules__ = ["peft.utils.other"]

import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from peft.utils.other import get_pattern_key

from qlora_kit.adapters.attaching import fingerprint_of, read_config, read_shapes, trained_ids, vocabulary_of
from qlora_kit.adapters.targets import expert_rank, targeted_layers, targeted_stacks
from qlora_kit.backend import Backend
from qlora_kit.config import Config, Lora, Train
from qlora_kit.console import listed
from qlora_kit.data.chat import ChatFormat
from qlora_kit.data.corpus import Batches, Corpus, load_data
from qlora_kit.data.selection import OF_PAIRS
from qlora_kit.engine.memory.budget import STEPS_SAMPLED, Workload
from qlora_kit.errors import UserError
from qlora_kit.hub import Repo
from qlora_kit.packing import Group
from qlora_kit.runs.finding import find_model
from qlora_kit.runs.identity import Identity, Kept
from qlora_kit.runs.provenance import Provenance
from qlora_kit.training.objectives import LEARNING_RATES, WITH_REFERENCE, groups_for
from qlora_kit.weights.base import Base
from qlora_kit.weights.finding import find_weights
from qlora_kit.weights.quantized import outputs_of


class TrainingSetup:
    def __init__(self, config: Config, backend: Backend, kept: Kept | None = None):
        kept = kept or Kept()
        repo = find_weights(config.model, kept.commit or config.revision, config.trust_remote_code)
        start = config.lora.init_from
        self.start: Repo | None
        self.parent: Provenance | None
        self.start, self.parent = find_model(start, config.trust_remote_code) if start else (None, None)
        if kept.inherits:
            config = _inheriting(config, self.parent or Provenance.read(repo), bool(self.parent), backend)
        data, train = config.data, config.train
        plain_experts = kept.plain_experts or bool(self.parent and self.parent.plain_experts)
        self.base = Base(repo, config.quantization, backend, plain_experts=plain_experts)
        if start and Path(start).expanduser().resolve().is_relative_to(Path(config.output_dir).resolve()):
            raise UserError("lora.init_from lies inside output_dir. Set another output_dir for the new run.")
        tokenizer = self.start if self.start and self.start.file("tokenizer_config.json") else self.base.repo
        self.chat = ChatFormat(tokenizer, data.chat_template, data.template_args, data.added_tokens, kept.today)
        lora = self._inherit(config.lora, self.start) if self.start else config.lora

        if (data.max_length or 0) > self.base.context and not hasattr(self.base.text_config, "rope_parameters"):
            raise UserError(
                f"data.max_length is {data.max_length:,}, but the model has {self.base.context:,} positions."
            )
        if lora.dora and train.shard_base:
            raise UserError("PEFT's DoRA reads whole weights, so it doesn't go with train.shard_base.")
        self.trainable = sum(map(math.prod, read_shapes(self.start).values())) if self.start else self._count_new(lora)

        self.text_window = kept.text_window or self.base.context
        objective = kept.objective if train.objective == "auto" else train.objective
        self.train, self.validation = load_data(
            data, objective, self.chat, self.base.context, train.seed, self.text_window
        )
        settled = {"quantization": self.base.quantization, "lora": lora, "train": _for_objective(train, self.train)}
        self.config = config.model_copy(update=settled)
        self.batches = Batches(self.train, train.batch_size, train.shuffle, train.seed)
        self.steps = train.max_steps or max(1, math.ceil(round(train.epochs * self.batches.per_epoch, 6)))

    def _count_new(self, lora: Lora) -> int:
        """The parameters of a new adapter."""
        layers, embedding = targeted_layers(self.base, lora.target_modules), self.base.skeleton.get_input_embeddings()
        if self.chat.new_ids and any(embedding.children()):
            raise UserError(
                "This model's embeddings have a norm of their own, which PEFT skips for tokens that it trains. Use a "
                "template whose tokens the model knows, and no data.added_tokens."
            )
        token_rows = len(self.chat.new_ids) * (1 if self.base.is_tied else 2)
        stacks = targeted_stacks(self.base, lora.target_modules).values()
        if lora.expert_r and not stacks:
            raise UserError("lora.expert_r is set, but the model has no experts, or lora.target_modules omits them.")
        if lora.dora and stacks:
            raise UserError(
                "PEFT has no DoRA for stacks of experts. Name only other layers in lora.target_modules, such as "
                "q_proj,k_proj,v_proj,o_proj."
            )
        on_layers = lora.r * sum(sum(layer.weight.shape) for layer in layers.values())
        on_layers += sum(map(outputs_of, layers.values())) if lora.dora else 0
        on_experts = expert_rank(self.base, lora) * sum(len(stack) * sum(stack.shape[1:]) for stack in stacks)
        return on_layers + on_experts + token_rows * embedding.embedding_dim

    def _inherit(self, lora: Lora, start: Repo) -> Lora:
        """An adapter's shape is its own. Only its dropout can change."""
        saved = read_config(start)
        targets = (
            [saved.target_modules] if isinstance(saved.target_modules, str) else sorted(saved.target_modules or ())
        )
        own = {"r": saved.r, "alpha": float(saved.lora_alpha), "rslora": saved.use_rslora, "target_modules": targets}
        own["dora"] = saved.use_dora
        if stacks := sorted(saved.target_parameters or ()):
            own["target_modules"] = targets + stacks
            own["expert_r"] = saved.rank_pattern.get(get_pattern_key(saved.rank_pattern, stacks[0]), saved.r)
        for key in own.keys() - {"target_modules"}:
            if key in lora.model_fields_set and getattr(lora, key) != own[key]:
                raise UserError(
                    f"lora.{key} is {getattr(lora, key)}, but the adapter in lora.init_from has {own[key]}."
                )
        shapes, embedding = read_shapes(start), self.base.skeleton.get_input_embeddings()
        has_all_rows = [vocabulary_of(self.base, saved, shapes), embedding.embedding_dim] in shapes.values()
        if set(self.chat.new_ids) - set(trained_ids(saved)) and (self.chat.has_grown or not has_all_rows):
            raise UserError("The template or data.added_tokens brings tokens that lora.init_from has no rows for.")
        return lora.model_copy(update=own)

    def provenance(self, step: int | None = None) -> Provenance:
        data, stores = self.config.data, self.train.stores
        systems = {system for store in stores for system in store.systems}
        is_shared = len(systems) == 1 and len(self.train) > 1  # by every conversation
        toolsets = {tools for store in stores for tools in store.toolsets}
        columns, source_columns = data.columns, [source.columns for source in data.train if source.columns]
        if self.parent and not (columns or source_columns):  # files for the first run still suit this one
            columns, source_columns = self.parent.columns, self.parent.source_columns
        return Provenance.of(
            self.base,
            system=data.system or (min(systems) if is_shared else None) or None,
            tools=json.loads(min(toolsets)) if len(toolsets) == 1 and len(self.train) > 1 else None,
            has_conversations=bool(systems or (self.parent and self.parent.has_conversations)),
            needs_repairs=any(store.needs_repairs for store in stores)
            or bool(self.parent and self.parent.needs_repairs),
            columns=columns,
            source_columns=source_columns,
            ignore=data.ignore,
            step=step,
        )

    def groups(self, step: int) -> list[Group]:
        return groups_for(self.train.objective, self.batches(step))

    def workload(self) -> Workload:
        corpus = max(filter(None, (self.train, self.validation)), key=lambda corpus: self._extents(corpus).max())
        longest = int(self._extents(corpus).argmax())
        return Workload(
            base=self.base,
            settings=self.config.train,
            trainable=self.trainable,
            has_reference=self.train.objective in WITH_REFERENCE,
            has_dora=self.config.lora.dora,
            has_dropout=bool(self.config.lora.dropout),
            steps=self.steps,
            groups=self.groups,
            tokens=float(self.train.items["tokens"].sum()) * self.steps / self.batches.per_epoch,
            longest=int(self._extents(corpus)[longest]),
            where_longest="{}, row {}".format(*corpus.where(longest)),
            meets_longest_late=self.steps >= self.batches.per_epoch or self.steps > STEPS_SAMPLED,
        )

    def _extents(self, corpus: Corpus) -> np.ndarray:
        """For each item, the tokens that must fit in memory at once. A pair's prompt is there once, if it is shared."""
        if corpus.objective not in OF_PAIRS:
            return corpus.items["longest"]
        more_prompts = int(corpus.objective == "orpo") if self.config.lora.dropout else -1
        return corpus.items["tokens"] + more_prompts * corpus.items["prompt"]

    def identity(self) -> Identity:
        contents = {
            "base model": self.base.fingerprint,
            "training data, tokenizer or template": self.train.fingerprint,
            "validation data": self.validation.fingerprint if self.validation else None,
        }
        if self.start and self.train.objective in WITH_REFERENCE:
            contents["reference, which is the adapter in lora.init_from,"] = fingerprint_of(self.start)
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
        rejected = sum(store.rejected for store in self.train.stores)
        return {
            "duplicates": len(originals) - len(np.unique(digests)),
            "also in eval": int(np.isin(self.validation.items["digest"], digests).sum()) if self.validation else 0,
            "rejected answers, which are not learned": rejected if self.train.objective == "sft" else 0,
            **Counter(str(row["reason"]) for row in self.left_out),
        }


def _for_objective(train: Train, corpus: Corpus) -> Train:
    objective = corpus.objective
    if objective == "kto":
        is_bad = np.concatenate([store.column("is_bad") for store in corpus.stores])
        if is_bad.all() or not is_bad.any():
            kind = "bad" if is_bad.all() else "good"
            raise UserError(f"KTO needs good answers and bad ones, and every row is labelled as a {kind} answer.")
        if train.batch_size == 1:
            raise UserError("KTO compares each answer with the others of its step. Raise train.batch_size above 1.")
    has_rate = "learning_rate" in train.model_fields_set or objective == "sft"
    rate = train.learning_rate if has_rate else LEARNING_RATES[objective]
    return train.model_copy(update={"objective": objective, "learning_rate": rate})


def _inheriting(config: Config, parent: Provenance | None, is_adapter: bool, backend: Backend) -> Config:
    """What the config leaves unsaid is as in the run that made its starting point: an adapter, or a merged model."""
    if not parent:
        return config
    data, quantization = config.data, config.quantization
    if "system" not in data.model_fields_set:
        data = data.model_copy(update={"system": parent.system})
    if is_adapter:
        unsaid = parent.quantization.model_dump(exclude=quantization.model_fields_set)
        if unsaid.get("compute_dtype") == "bfloat16" and backend.default_dtype("") != torch.bfloat16:
            del unsaid["compute_dtype"]  # this device lacks it
        quantization = quantization.model_copy(update=unsaid)
    return config.model_copy(update={"data": data, "quantization": quantization})
