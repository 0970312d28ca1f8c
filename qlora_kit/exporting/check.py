"""Reading an export back, and measuring how far it is from the trained model."""

from pathlib import Path

import torch
from torch import Tensor

from qlora_kit.backend import backend_of, release_memory
from qlora_kit.data.conversation import Conversation
from qlora_kit.data.corpus import Corpus
from qlora_kit.engine.memory.budget import Budget
from qlora_kit.evaluation.comparison import compare_examples
from qlora_kit.exporting.merge import Merged
from qlora_kit.kernels.head import divergence
from qlora_kit.models import ModelSource
from qlora_kit.ranks import own_backend
from qlora_kit.weights.on_disk import Fetched, OnDisk
from qlora_kit.weights.supplier import Supplier

QUESTION = "Name three things to pack for a hike."
ANSWER = "Take a map, enough water, and a warm jacket."
OPENING, SCORED = 8, 24  # tokens at the two ends of that conversation. A long system prompt's middle is left out.


def fits_beside_its_export(model: ModelSource) -> bool:
    """For one below 8 bits, which takes less than a byte a weight."""
    return Budget(own_backend()).can_load(sum(model.base.planned_bytes()) + model.base.weight_count)


def divergence_on_rows(model: ModelSource, path: Path, held_out: Corpus) -> float:
    """What `compare` gives, with both models in memory."""
    examples = held_out.examples(range(len(held_out)))
    exported = ModelSource.find(path, own_backend(), trust_remote_code=model.base.repo.trust_remote_code)
    sums = compare_examples(model.on(own_backend(), "auto").load(), exported.load(), examples)
    return float(sums[:, 0].sum() / sum(len(example.targets) for example in examples))


def divergence_layer_by_layer(model: ModelSource, path: Path, merged: Merged) -> float:
    """KL(trained || export) for a token of one conversation, in float32. One matrix is in memory at a time."""
    prompt = model.chat.prompt(Conversation([{"role": "user", "content": QUESTION}], [False]))
    ids = prompt + model.chat.encoder.after(None, ANSWER)
    ids = (ids[:OPENING] + ids[OPENING:][-SCORED:])[-model.base.context :]

    trained = model.on(backend_of("cpu"), "float32")
    expected = _predictions(trained, Fetched(model.base, merged.supplier) if model.base.to_4bit else None, ids)
    release_memory()
    exported = ModelSource.find(path, backend_of("cpu"), None, "float32", None, model.base.repo.trust_remote_code)
    return divergence(expected, _predictions(exported, None, ids)).mean().item()


@torch.no_grad()
def _predictions(source: ModelSource, supplier: Supplier | None, ids: list[int]) -> Tensor:
    model = source.load(supplier=supplier or OnDisk(source.base)).model
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -SCORED:].log_softmax(-1)
