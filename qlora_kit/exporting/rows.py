"""The rows that an export is calibrated on, and those that it is judged on."""

from dataclasses import dataclass, replace
from glob import glob
from pathlib import Path

import numpy as np

from qlora_kit.calibration.sample import draw
from qlora_kit.config import Source, load_config
from qlora_kit.console import say
from qlora_kit.data.corpus import Corpus, hold_out, load_data
from qlora_kit.errors import UserError
from qlora_kit.evaluation.reading import HowToRead
from qlora_kit.models import ModelSource
from qlora_kit.packing import Example
from qlora_kit.runs.identity import read_info

JUDGED_TOKENS, JUDGED_SHARE = 6000, 0.1


@dataclass
class Rows:
    sample: list[Example]
    held_out: Corpus | None  # from calibration, and also from training if the run has validation data


def find_rows(model: ModelSource, data: str | None, how: HowToRead) -> Rows | None:
    if data:
        train, held_out = how.corpus(data, model), None
    else:
        try:
            train, held_out = _data_of_run(model)
        except UserError as error:
            say(f"Rounding plainly, which loses several times as much: {error} Calibrate with --data FILE.")
            return None
    if held_out is None and len(np.unique(train.items["digest"])) > 1:
        train, held_out = hold_out(train, JUDGED_SHARE, seed=0)
    if held_out:
        items = np.random.default_rng(0).permutation(held_out.items)
        held_out = replace(held_out, items=items[: 1 + np.searchsorted(items["tokens"].cumsum(), JUDGED_TOKENS)])
    return Rows(draw(train), held_out)


def _data_of_run(model: ModelSource) -> tuple[Corpus, Corpus | None]:
    if not model.run:
        raise UserError("an adapter by itself has no training data.")
    info, config = read_info(model.run), load_config(model.run / "config.yaml")

    def found(source: Source) -> Source:
        if source.path == "<rows>":
            raise UserError("the run's rows were passed in Python.")
        path = Path(info.working_folder, source.path)
        return source.model_copy(update={"path": str(path)}) if path.exists() or glob(str(path)) else source

    data = config.data.model_copy(update={"train": [found(source) for source in config.data.train]})
    if isinstance(data.eval, list):
        data.eval = [found(source) for source in data.eval]
    context = model.base.context
    return load_data(data, info.objective, model.chat, context, config.train.seed, info.text_window or context)
