"""One sitting of a run: claim the folder, load, resume if there is a checkpoint, train, and save the adapter."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from peft import PeftModel

from qlora_kit import atomic
from qlora_kit.adapters.attaching import load_adapter, new_adapter, removed_afterwards, save_adapter, without_adapter
from qlora_kit.backend import release_memory
from qlora_kit.config import Config
from qlora_kit.console import say
from qlora_kit.engine.engine import Engine
from qlora_kit.engine.memory.budget import TrainingBudget
from qlora_kit.engine.memory.report import expected_planner
from qlora_kit.errors import UserError
from qlora_kit.evaluation.evaluator import Evaluator
from qlora_kit.evaluation.reading import HowToRead
from qlora_kit.evaluation.tasks import HowToScore
from qlora_kit.models import LoadedModel, ModelSource
from qlora_kit.ranks import Ranks, own_backend
from qlora_kit.runs.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from qlora_kit.runs.directory import RunDirectory
from qlora_kit.runs.handover import write_beside_weights
from qlora_kit.runs.metrics import repair_metrics
from qlora_kit.runs.provenance import Provenance
from qlora_kit.runs.receipt import Receipt
from qlora_kit.training.calibrating import codes_for_run
from qlora_kit.training.loop import Ending, Loop
from qlora_kit.training.optimizer import Optimizer
from qlora_kit.training.run import Run, last_step
from qlora_kit.training.setup import TrainingSetup
from qlora_kit.training.summary import opening_summary, sample_answers
from qlora_kit.training.tracking import Tracker
from qlora_kit.weights.loading import load_model


def train(config: Config, restart: bool, lender: LoadedModel | None, receipt: Receipt) -> Run:
    ranks, directory = Ranks.launched(config.train.shard_base), RunDirectory(Path(config.output_dir))
    with ExitStack() as stack:
        stack.callback(release_memory)
        if ranks.is_main:  # the only one that touches the folder, so machines need share no disk
            stack.enter_context(directory.claimed(restart))
        directory.info = ranks.from_main(directory.info)
        with ranks.one_for_each_machine_first():
            setup = TrainingSetup(config, own_backend(), directory.kept(config))
        if len(set(ranks.gather(setup.train.fingerprint))) > 1:
            raise UserError("The processes read different training data. Give every machine the same files.")
        if finished := ranks.from_main(directory.finished(setup.identity()) if ranks.is_main else None):
            if ranks.is_main:
                repair_metrics(finished, last_step(finished))
                if finished == directory.path:
                    receipt.write(directory.notice_of_end(config))
            return Run(finished)
        run = Run(directory.path)
        if ranks.in_lockstep and config.tasks:
            raise UserError(
                "`tasks` run in one process, which a sharded base doesn't allow. Use `qlora-kit eval` after."
            )
        source = ModelSource(setup.base, setup.chat, None, setup.provenance(), directory.path)
        evaluator = (
            Evaluator(config.tasks, source, HowToRead(), HowToScore(metric=config.metric)) if config.tasks else None
        )

        adapted, loop = _load(setup, ranks, lender, stack, directory)
        if evaluator and config.train.runs_tasks:
            loop.score_tasks = partial(_score_tasks, evaluator, LoadedModel(source, loop.engine.model, adapted), loop)
        _resume(loop, directory)
        if ranks.is_main:
            ending, tracker = _run_and_save(loop, directory, adapted, source, stack)
        else:
            ending = loop.run(lambda figures: None, lambda: None)
        ranks.finish()
        if ending == "interrupted":
            say(f"Saved at step {loop.progress.step:,}. Run the same command again to resume.")
            raise KeyboardInterrupt
        if ranks.is_main:
            receipt.write(directory.notice_of_end(config))
        if ranks.is_main and not ranks.in_lockstep:
            _add_samples(run, loop, adapted)
            if evaluator:
                run.evaluation = evaluator(LoadedModel(source, loop.engine.model, adapted))
                tracker.wandb.log({"step": loop.progress.step} | run.evaluation.figures())
        return run


def _load(
    setup: TrainingSetup, ranks: Ranks, lender: LoadedModel | None, stack: ExitStack, directory: RunDirectory
) -> tuple[PeftModel, Loop]:
    """The model with its adapter, and the loop that trains it. `stack` undoes what a borrowed model would keep."""
    base, config = setup.base, setup.config
    if lender:
        base.has_lookups_on_host = lender.base.has_lookups_on_host
    budget = TrainingBudget(setup.workload(), ranks.count, weights_loaded=lender is not None)
    budget.check(expected_planner(budget))
    stack.enter_context(budget.enforced())
    if base.quantization.rounding == "calibrated" and not lender:
        memory = budget.limit - budget.parts["process and libraries"]
        base.calibrated = codes_for_run(setup, directory, ranks, memory)
    model = lender.lend(base) if lender else load_model(base, sharded=ranks.in_lockstep)
    if lender:
        stack.enter_context(removed_afterwards(model))
    if setup.start:
        adapted = load_adapter(model, base, setup.start, config.lora.dropout)
    else:
        adapted = new_adapter(model, base, config.lora, setup.chat.new_ids, config.train.seed)

    engine = Engine(model, base, setup.chat.tokenizer, budget, ranks)
    budget.check(engine.planner)
    release_memory()  # the probe's, before the optimizer takes its own
    optimizer = Optimizer(dict(model.named_parameters()), config.train.optimizer, config.train.weight_decay)
    loop = Loop(setup, engine, optimizer)
    engine.record_graphs(loop.objective, optimizer.gradient)
    say(opening_summary(setup, engine))
    return adapted, loop


def _score_tasks(evaluator: Evaluator, model: LoadedModel, loop: Loop) -> dict[str, float]:
    """By the run's own engine, which keeps to its memory limit."""
    model.engine, ranks = loop.engine, loop.engine.ranks
    return ranks.from_main(evaluator.figures(model) if ranks.is_main else {})


def _resume(loop: Loop, directory: RunDirectory) -> None:
    ranks, planner = loop.engine.ranks, loop.engine.planner
    is_reader = ranks.is_main and directory.info
    if saved := ranks.from_main(
        load_checkpoint(directory.checkpoints, loop.optimizer.layout, loop.setup.base) if is_reader else None
    ):
        loop.restore(saved)
        if abs(loop.progress.budget - planner.room) < 0.03 * planner.room:  # the same memory, measured again
            planner.set_room(loop.progress.budget)
        say(f"Resuming after step {loop.progress.step:,}.")


def _run_and_save(
    loop: Loop, directory: RunDirectory, adapted: PeftModel, source: ModelSource, stack: ExitStack
) -> tuple[Ending, Tracker]:
    """The first process's part. Afterwards `source` has the provenance of the adapter that was kept."""
    setup = loop.setup
    info = directory.begin(setup.identity(), setup.left_out, setup.base.calibrated)
    tracker = Tracker(directory.path, setup.config, info.id, loop.progress.step, setup.steps, setup.base.backend)
    stack.callback(tracker.wandb.finish)
    with tracker.bar:
        ending = loop.run(tracker.log, lambda: _save_checkpoint(loop, directory, adapted, tracker))
    release_memory()
    if not (ending == "interrupted" and info.ends):  # a finished adapter stays until its extension is finished
        source.provenance = _save_adapter(loop, directory, adapted)
    tracker.plot()
    directory.mark(finished=False if ending == "interrupted" else ending)
    return ending, tracker


def _add_samples(run: Run, loop: Loop, adapted: PeftModel) -> None:
    if loop.reference and loop.setup.start:
        run.compared_with, untuned = "before", loop.reference.as_at_the_start()
    else:
        untuned = without_adapter(adapted)
    run.samples = sample_answers(loop.setup, loop.engine, untuned)


def _save_checkpoint(loop: Loop, directory: RunDirectory, adapted: PeftModel, tracker: Tracker) -> None:
    loop.progress.budget = loop.engine.planner.room
    tracker.flush()
    write = partial(_write_adapter, adapted, loop.setup, loop.setup.provenance(loop.progress.step))
    saved = Checkpoint(loop.progress, loop.state(), loop.optimizer.layout)
    save_checkpoint(directory.checkpoints, saved, write, loop.settings.keep_checkpoints)


def _save_adapter(loop: Loop, directory: RunDirectory, adapted: PeftModel) -> Provenance:
    step = loop.progress.step
    if loop.best is not None:
        step = loop.progress.best_step
        loop.optimizer.weights.data.copy_(loop.best)
        what = f"best {loop.settings.best_by}" if loop.settings.best_by else "lowest validation loss"
        say(f"Keeping the adapter of step {step:,}, with the {what}: {loop.sign * (loop.progress.best_loss or 0):.4f}.")
    provenance = loop.setup.provenance(step)
    with atomic.staged(directory.adapter) as stage:
        _write_adapter(adapted, loop.setup, provenance, stage)
        directory.make_way_for_adapter()
    return provenance


def _write_adapter(adapted: PeftModel, setup: TrainingSetup, provenance: Provenance, folder: Path) -> None:
    save_adapter(adapted, folder)
    write_beside_weights(folder, setup.base, setup.chat, provenance)
