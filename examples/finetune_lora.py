"""Fine-tunes a language model on a text file, with transformers' Trainer and LoRA.

    pytorch-mpi run --hostfile hosts --share runs finetune_lora.py my-text.txt

Trainer expects all ranks to see one disk, which --share gives them. The script saves every few
steps and when it is told to stop, and resumes from there. The result is an adapter, in a folder
that `peft.AutoPeftModelForCausalLM.from_pretrained` loads.
"""

import argparse
import os
from pathlib import Path

import checkpoints
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

# Trainer does not say whether it has finished writing a checkpoint.
COMPLETE = "complete"


class SaveAndStop(TrainerCallback):
    def __init__(self) -> None:
        self.request = checkpoints.StopRequest()
        self.has_stopped = False

    def on_step_end(self, args, state, control, **_) -> None:
        if self.request.has_come():
            self.has_stopped = control.should_save = control.should_training_stop = True

    def on_save(self, args, state, control, **_) -> None:
        dist.barrier()
        if state.is_world_process_zero:
            Path(args.output_dir, f"checkpoint-{state.global_step}", COMPLETE).touch()
            print(f"saved after step {state.global_step}", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file to learn from")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--batch-size", type=int, default=2, help="of each rank")
    parser.add_argument("--length", type=int, default=128, help="tokens in each sample")
    parser.add_argument("--output", type=Path, default=Path("runs/lora"))
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"there is no file {options.text}. Send it with `pytorch-mpi sync FILE`.")
    return options


def main() -> None:
    options = parse_options()
    if not torch.cuda.is_available():
        # Accelerate would take "cpu:0", to which transformers 5.17 cannot restore a checkpoint.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    dist.init_process_group("mpi")
    stop = SaveAndStop()
    step, checkpoint = checkpoints.find_newest(options.output, f"checkpoint-*/{COMPLETE}")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < options.length:
        raise SystemExit(f"{options.text} has only {len(tokens)} tokens. Lower --length.")
    rows = tokens.unfold(0, options.length, options.length)

    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    arguments = TrainingArguments(
        str(options.output),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        learning_rate=1e-3,
        save_steps=options.save_every,
        save_total_limit=3,
        logging_steps=10,
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
        use_cpu=not torch.cuda.is_available(),
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[stop])
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks, starting after step {step}", flush=True)
    if step < options.steps or checkpoint is None:
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    else:
        model.load_adapter(checkpoint, "default")
    if stop.has_stopped:
        stop.request.exit()
    trainer.save_model(str(options.output / "adapter"))
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(options.output / "adapter")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
