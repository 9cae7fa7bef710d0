"""A Hugging Face `Trainer` script with torchao's float8, emulated where there is no GPU."""

import argparse
import shutil
import sysconfig
from pathlib import Path

import torch
import transformers
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import fp8gate

LENGTH = 64


def examples():
    """Windows of bytes from Python's own library: one list to train on, and one held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    tokens = torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8).long()
    rows = [{"input_ids": row, "labels": row} for row in tokens.split(LENGTH)[:-1]]
    return [row for index, row in enumerate(rows) if index % 100], rows[::100]


def convert(model, recipe):
    config = Float8LinearConfig.from_recipe_name(recipe)
    config = Float8LinearConfig(**vars(config) | {"emulate": not torch.cuda.is_available()})
    convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name != "lm_head")


class SwitchToFp8(transformers.TrainerCallback):
    """After the BF16 warm-up. The new layers train the same parameters, so the optimiser carries on."""

    def __init__(self, recipe, warmup):
        self.recipe, self.warmup = recipe, warmup

    def on_step_begin(self, args, state, control, model, **_):
        if self.recipe != "bf16" and state.global_step == self.warmup:
            convert(model, self.recipe)


class SaveForForks(transformers.TrainerCallback):
    """Keeps the whole state after each of these steps, in a folder named by the step."""

    def __init__(self, steps, folder):
        self.steps, self.folder = steps, folder

    def on_step_end(self, args, state, control, **_):
        control.should_save = str(state.global_step) in self.steps

    def on_save(self, args, state, control, **_):
        shutil.move(f"{args.output_dir}/checkpoint-{state.global_step}", f"{self.folder}/{state.global_step}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--precision", choices=["bf16", "tensorwise", "rowwise"], default="tensorwise")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--warmup", type=int, default=0)
    parser.add_argument("--output", default="output")
    parser.add_argument("--save-at", default="")
    parser.add_argument("--save-to")
    parser.add_argument("--resume")
    args = parser.parse_args()

    transformers.set_seed(args.seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes))
    fp8gate.attach(model)

    train, held_out = examples()
    settings = transformers.TrainingArguments(
        output_dir=args.output,
        seed=args.seed,
        max_steps=args.steps,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=4,
        per_device_eval_batch_size=64,
        learning_rate=1e-3,
        warmup_steps=args.steps // 10,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=args.steps,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    callbacks = [SwitchToFp8(args.precision, args.warmup), SaveForForks(args.save_at.split(","), args.save_to)]
    trainer = transformers.Trainer(model, settings, train_dataset=train, eval_dataset=held_out, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.save_state()


if __name__ == "__main__":
    main()
