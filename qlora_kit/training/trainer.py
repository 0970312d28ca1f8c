"""One sitting of a run: claim the folder, load, resume if there is a checkpoint, train, and save the adapter."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object
from torch import nn

from qlora_kit import atomic
from qlora_kit.config import Config
from qlora_kit.console import say
from qlora_kit.errors import UserError
from qlora_kit.loaded import Loaded
from qlora_kit.model.adapter import load_adapter, new_adapter, removed_afterwards, save_adapter
from qlora_kit.model.device import processes, release_memory, reusing_memory
from qlora_kit.model.loading import load_model
from qlora_kit.model.probe import TEXT, choose_path, repays_compiling
from qlora_kit.record import Record
from qlora_kit.training.checkpoints import load_checkpoint, save_checkpoint
from qlora_kit.training.folder import Folder, Run
from qlora_kit.training.job import Job
from qlora_kit.training.loop import Loop
from qlora_kit.training.memory import Memory
from qlora_kit.training.optimizer import Optimizer
from qlora_kit.training.step import Stepper
from qlora_kit.training.summary import opening_summary, sample_answers
from qlora_kit.training.tracking import Tracker

# Scores the tuned model on the config's tasks. The result has `figures()`, for W&B.
Evaluate = Callable[[Loaded], Any]


def train(config: Config, restart: bool, loaded: Loaded | None, evaluate: Evaluate | None) -> Run:
    ranks, folder = processes(), Folder(Path(config.output_dir))
    with ExitStack() as stack:
        if ranks.is_main_process:  # the only one that touches the folder, so machines need share no disk
            stack.enter_context(folder.claimed(restart))
        folder.info = broadcast_object_list([folder.info])[0]
        is_same_model = not config.revision and folder.info.get("model") == config.model
        with ranks.local_main_process_first():
            job = Job(config, ranks.device, folder.today, folder.info["revision"] if is_same_model else None)
        if len(set(gather_object([job.train.fingerprint]))) > 1:
            raise UserError("The processes read different training data. Give every machine the same files.")
        if folder.is_finished(job):
            say(f"The run in {folder.path} is finished. Raise train.epochs or train.max_steps to train it longer.")
            return Run(folder.path)
        memory = Memory(job, ranks.num_processes, weights_loaded=loaded is not None)
        memory.check(memory.expected_plan())
        stack.callback(release_memory)
        is_sharded = config.train.shard_base and ranks.num_processes > 1
        model = loaded.lend(job.base) if loaded else load_model(job.base, sharded=is_sharded)
        return Sitting(job, folder, memory, is_sharded, model, stack).train(evaluate)


class Sitting:
    def __init__(self, job: Job, folder: Folder, memory: Memory, is_sharded: bool, model: nn.Module, stack: ExitStack):
        self.job, self.folder, self.model, self.stack, self.is_sharded = job, folder, model, stack, is_sharded
        self.ranks, config = processes(), job.config
        self.adapted = stack.enter_context(
            removed_afterwards(
                model,
                lambda: (
                    load_adapter(model, job.base, job.start, config.lora.dropout)
                    if job.start
                    else new_adapter(model, job.base, config.lora, job.chat.new_ids, config.train.seed)
                ),
            )
        )
        tokens = job.steps * job.train.items["tokens"].sum() / job.batches.per_epoch / self.ranks.num_processes
        scorer = choose_path(model, job.chat.tokenizer(TEXT).input_ids, repays_compiling(job.base, tokens))
        if is_sharded and (job.longest[0] > scorer.fast.longest or len(set(gather_object([scorer.fast.name]))) > 1):
            scorer.fast = scorer.stock  # processes on different paths would gather weights in different orders
        plan = memory.plan(
            scorer.stock.name if job.longest[0] > scorer.fast.longest else scorer.fast.name, scorer.fast.longest
        )
        plan.set_budget(min(gather_object([plan.budget])))
        memory.check(plan)

        trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.layout = list(trainable)
        release_memory()
        optimizer = Optimizer(list(trainable.values()), config.train.optimizer, config.train.weight_decay)
        self.loop = Loop(job, Stepper(scorer, plan, optimizer.gradient, self.ranks, is_sharded), optimizer)
        say(opening_summary(job, model, scorer, self.ranks.num_processes, is_sharded))
        self._resume()
        release_memory()

    def _resume(self) -> None:
        loop, plan = self.loop, self.loop.stepper.plan
        is_reader = self.ranks.is_main_process and self.folder.info
        saved = broadcast_object_list([load_checkpoint(self.folder.checkpoints, self.layout) if is_reader else None])[0]
        if saved:
            loop.progress, tensors = saved
            loop.optimizer.restore(tensors)
            loop.best = tensors.get("best")
            if abs(loop.progress.budget - plan.budget) < 0.03 * plan.budget:  # the same memory, measured again
                plan.set_budget(loop.progress.budget)
            say(f"Resuming after step {loop.progress.step:,}.")

    def train(self, evaluate: Evaluate | None) -> Run:
        job, folder, loop, run = self.job, self.folder, self.loop, Run(self.folder.path)
        if not self.ranks.is_main_process:
            with reusing_memory(job.base.device):
                ending = loop.run(lambda figures: None, lambda: None)
        else:
            folder.begin(job)
            tracker = Tracker(
                folder.path, job.config, folder.info["id"], loop.progress.step, job.steps, job.base.device
            )
            self.stack.callback(tracker.wandb.finish)
            with reusing_memory(job.base.device), tracker.bar:
                ending = loop.run(tracker.log, lambda: self._save_checkpoint(tracker))
            self._save_adapter()
            tracker.plot()
            folder.mark(finished=ending != "interrupted" and ending)
        self.ranks.wait_for_everyone()  # a launcher ends all processes when the first one fails
        if ending == "interrupted":
            say(f"Saved at step {loop.progress.step:,}. Run the same command again to resume.")
            raise KeyboardInterrupt
        if self.ranks.is_main_process and not self.is_sharded:
            run.samples = sample_answers(job, self.model)
            if evaluate:
                run.evaluation = evaluate(
                    Loaded(job.base, self.model, self.adapted, job.chat, job.config.data.system, folder.path)
                )
                tracker.wandb.log({"step": loop.progress.step} | run.evaluation.figures())
        return run

    def _save_checkpoint(self, tracker: Tracker) -> None:
        loop = self.loop
        loop.progress.budget = loop.stepper.plan.budget
        tracker.flush()
        tensors = loop.optimizer.state() | ({} if loop.best is None else {"best": loop.best})
        save_checkpoint(self.folder.checkpoints, loop.progress, tensors, self.layout)

    def _save_adapter(self) -> None:
        base, loop, step = self.job.base, self.loop, self.loop.progress.step
        if loop.best is not None:
            step = loop.progress.best_step
            loop.optimizer.weights.data.copy_(loop.best)
            say(
                f"Keeping the adapter of step {step:,}, which has the lowest validation loss: {loop.progress.best_loss:.4f}."
            )
        record = Record(
            base=base.repo.name,
            revision=base.repo.revision,
            fingerprint=base.fingerprint,
            quantization=base.quantization,
            system=self.job.config.data.system,
            step=step,
        )
        usage = "This is a PEFT adapter. Load the base in that precision, then call `PeftModel.from_pretrained`."
        with atomic.staged(self.folder.adapter) as stage:
            save_adapter(self.adapted, stage)
            record.write(stage, self.job.chat, base.repo.json("generation_config.json"), "peft", usage)
            atomic.remove(self.folder.adapter)  # an earlier sitting's; the checkpoint can always make it again
