"""One sitting of a run: claim the folder, load, resume if there is a checkpoint, train, and save the adapter."""

import atexit
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object
from peft import PeftModel
from torch import nn

from qlora_kit import atomic
from qlora_kit.config import Config
from qlora_kit.console import say
from qlora_kit.errors import UserError
from qlora_kit.loaded import Loaded, Stored
from qlora_kit.model.adapter import load_adapter, new_adapter, removed_afterwards, save_adapter
from qlora_kit.model.device import allocator_held_to, processes, release_memory
from qlora_kit.model.heap import reusing_memory, trim_heap
from qlora_kit.model.loading import load_model
from qlora_kit.model.probe import TEXT, choose_path, repays_compiling
from qlora_kit.record import Record
from qlora_kit.training.checkpoints import load_checkpoint, save_checkpoint
from qlora_kit.training.folder import Folder
from qlora_kit.training.job import Job
from qlora_kit.training.loop import Loop
from qlora_kit.training.memory import Memory
from qlora_kit.training.optimizer import Optimizer
from qlora_kit.training.run import Run
from qlora_kit.training.step import Stepper
from qlora_kit.training.summary import opening_summary, sample_answers
from qlora_kit.training.tracking import Tracker

# Reads the config's tasks, and gives the function that runs them on the tuned model.
ReadTasks = Callable[[Stored], Callable[[Loaded], Any]]


def train(config: Config, restart: bool, loaded: Loaded | None, read_tasks: ReadTasks) -> Run:
    ranks, folder = processes(), Folder(Path(config.output_dir))
    with ExitStack() as stack:
        stack.callback(release_memory)
        if ranks.is_main_process:  # the only one that touches the folder, so machines need share no disk
            stack.enter_context(folder.claimed(restart))
        folder.info = broadcast_object_list([folder.info])[0]
        with ranks.local_main_process_first():
            job = Job(config, ranks.device, folder.today, folder.commit_of(config))
        if len(set(gather_object([job.train.fingerprint]))) > 1:
            raise UserError("The processes read different training data. Give every machine the same files.")
        if broadcast_object_list([ranks.is_main_process and folder.is_finished(job)])[0]:
            say(f"The run in {folder.path} is finished. Raise train.epochs or train.max_steps to train it longer.")
            return Run(folder.path)
        is_sharded = config.train.shard_base and ranks.num_processes > 1
        if is_sharded and config.tasks:
            raise UserError(
                "`tasks` run in one process, which a sharded base doesn't allow. Use `qlora-kit eval` after."
            )
        stored = Stored(job.base, job.chat, None, Record.of(job.base, config.data), folder.path)
        evaluate = read_tasks(stored) if config.tasks else None
        memory = Memory(job, ranks.num_processes, weights_loaded=loaded is not None)
        memory.check(memory.expected_plan())

        stack.enter_context(allocator_held_to(memory.for_allocator, ranks.device))
        model = loaded.lend(job.base) if loaded else load_model(job.base, sharded=is_sharded)
        stack.enter_context(removed_afterwards(model))
        stack.enter_context(reusing_memory(ranks.device, memory.ceiling))
        if job.start:
            adapted = load_adapter(model, job.base, job.start, config.lora.dropout)
        else:
            adapted = new_adapter(model, job.base, config.lora, job.chat.new_ids, config.train.seed)
        layout = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        loop = _new_loop(job, model, memory, is_sharded)
        _resume(loop, folder, layout)

        run = Run(folder.path)
        if ranks.is_main_process:
            folder.begin(job)
            tracker = Tracker(folder.path, job.config, folder.info["id"], loop.progress.step, job.steps, ranks.device)
            stack.callback(tracker.wandb.finish)
            with tracker.bar:
                ending = loop.run(tracker.log, lambda: _save_checkpoint(loop, folder, layout, tracker))
            trim_heap()
            _save_adapter(loop, folder, adapted)
            tracker.plot()
            folder.mark(finished=ending != "interrupted" and ending)
        else:
            ending = loop.run(lambda figures: None, lambda: None)
        ranks.wait_for_everyone()  # a launcher ends all processes as soon as one exits with an error
        atexit.register(ranks.destroy_process_group)  # only now: with a process missing, it could wait for it
        if ending == "interrupted":
            say(f"Saved at step {loop.progress.step:,}. Run the same command again to resume.")
            raise KeyboardInterrupt
        if ranks.is_main_process and not is_sharded:
            run.samples = sample_answers(job, adapted, loop.stepper.plan.longest)
            if evaluate:
                run.evaluation = evaluate(stored.holding(model, adapted))
                tracker.wandb.log({"step": loop.progress.step} | run.evaluation.figures())
        return run


def _new_loop(job: Job, model: nn.Module, memory: Memory, is_sharded: bool) -> Loop:
    ranks, settings, longest = processes(), job.config.train, job.longest[0]
    tokens = job.steps * job.train.items["tokens"].sum() / job.batches.per_epoch / ranks.num_processes
    compiled = repays_compiling(job.base, tokens) and not is_sharded  # a failure in one process would stall the rest
    scorer = choose_path(model, job.chat.tokenizer(TEXT).input_ids, compiled)
    if is_sharded and (longest > scorer.fast.longest or len(set(gather_object([scorer.fast.name]))) > 1):
        scorer.fast = scorer.stock  # processes on different paths would gather weights in different orders
    plan = memory.plan(scorer.stock.name if longest > scorer.fast.longest else scorer.fast.name, scorer.fast.longest)
    plan.set_budget(min(gather_object([plan.budget])))
    memory.check(plan)
    trim_heap()
    optimizer = Optimizer([p for p in model.parameters() if p.requires_grad], settings.optimizer, settings.weight_decay)
    if scorer.fast.name == "fused" and (sizes := memory.graph_sizes(plan)):
        scorer.record_graphs(sizes, optimizer.gradient, dropout=not plan.share)
    if scorer.graphs:
        plan.set_budget(plan.budget - plan.footprint.of_graphs(graph.size for graph in scorer.graphs))
    say(opening_summary(job, model, scorer, ranks.num_processes, is_sharded))
    return Loop(job, Stepper(scorer, plan, optimizer.gradient, ranks, is_sharded), optimizer)


def _resume(loop: Loop, folder: Folder, layout: list[str]) -> None:
    is_reader, plan = processes().is_main_process and folder.info, loop.stepper.plan
    if saved := broadcast_object_list([load_checkpoint(folder.checkpoints, layout) if is_reader else None])[0]:
        loop.progress, tensors = saved
        loop.optimizer.restore(tensors)
        loop.best = tensors.get("best")
        if abs(loop.progress.budget - plan.budget) < 0.03 * plan.budget:  # the same memory, measured again
            plan.set_budget(loop.progress.budget)
        say(f"Resuming after step {loop.progress.step:,}.")


def _save_checkpoint(loop: Loop, folder: Folder, layout: list[str], tracker: Tracker) -> None:
    loop.progress.budget = loop.stepper.plan.budget
    tracker.flush()
    tensors = loop.optimizer.state() | ({} if loop.best is None else {"best": loop.best})
    save_checkpoint(folder.checkpoints, loop.progress, tensors, layout)


def _save_adapter(loop: Loop, folder: Folder, adapted: PeftModel) -> None:
    job, step = loop.job, loop.progress.step
    if loop.best is not None:
        step = loop.progress.best_step
        loop.optimizer.weights.data.copy_(loop.best)
        say(f"Keeping the adapter of step {step:,}, with the lowest validation loss: {loop.progress.best_loss:.4f}.")
    usage = "This is a PEFT adapter. Load the base in that precision, then call `PeftModel.from_pretrained`."
    with atomic.staged(folder.adapter) as stage:
        save_adapter(adapted, stage)
        record = Record.of(job.base, job.config.data, step)
        record.write(stage, job.chat, job.base.repo.json("generation_config.json"), "peft", usage)
        atomic.remove(folder.adapter)  # an earlier sitting's; the checkpoint can always make it again
