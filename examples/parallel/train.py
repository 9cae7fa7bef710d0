"""torchao's float8 under tensor and sequence parallelism, FSDP2 or a pipeline. Start it with torchrun.

It runs over NCCL on GPUs, or over gloo and in emulation on a CPU.
"""

import argparse
import os
import sysconfig
from dataclasses import replace
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as styles
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8 import float8_tensor_parallel as fp8_styles

import fp8gate

WIDTH, HEAD_WIDTH, LENGTH, BATCH, MICRO_BATCHES = 64, 16, 64, 4, 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXCHANGES_FP8 = DEVICE == "cuda"
"""gloo gathers no FP8 activations."""


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        heads = (layer(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(WIDTH, eps=1e-5), Attention()
        self.mlp_norm = nn.RMSNorm(WIDTH, eps=1e-5)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        # torchao rounds its input under a GPU's autocast only.
        x = x + self.attention(self.attention_norm(x).bfloat16())
        return x + self.down(nn.functional.gelu(self.up(self.mlp_norm(x).bfloat16())))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.blocks = nn.ModuleDict({str(index): Block() for index in range(2)})
        self.norm, self.head = nn.RMSNorm(WIDTH, eps=1e-5), nn.Linear(WIDTH, 256, bias=False)

    def forward(self, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            x = self.embedding(x) if self.embedding else x
            for block in self.blocks.values():
                x = block(x)
            return self.head(self.norm(x)) if self.head else x


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def windows():
    """Of bytes from Python's own library: those to train on, and those held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
    tokens = torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8).long()
    rows = tokens.unfold(0, LENGTH + 1, LENGTH + 1).to(DEVICE)
    return rows[torch.arange(len(rows)) % 100 > 0], rows[::100][: 16 * BATCH]


def convert(model, recipe, gather_in_fp8):
    config = Float8LinearConfig.from_recipe_name(recipe)
    config = replace(config, emulate=DEVICE == "cpu", enable_fsdp_float8_all_gather=gather_in_fp8)
    convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name != "head")


def split_tensors(model, mesh, exchange_in_fp8):
    """Between the layers, each rank holds a part of the sequence."""
    columns, rows, prepare = styles.ColwiseParallel, styles.RowwiseParallel, styles.PrepareModuleInput
    plan = {
        "embedding": rows(input_layouts=Replicate(), output_layouts=Shard(1)),
        "*norm": styles.SequenceParallel(),
        "head": columns(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    styles.parallelize_module(model, mesh, plan)
    if exchange_in_fp8:
        columns, rows = fp8_styles.Float8ColwiseParallel, fp8_styles.Float8RowwiseParallel
        prepare = fp8_styles.PrepareFloat8ModuleInput
    for block in model.blocks.values():
        plan = {
            "*norm": styles.SequenceParallel(),
            "attention": prepare(input_layouts=Shard(1), desired_input_layouts=Replicate()),
            "attention.[qkv]": columns(),
            "attention.out": rows(output_layouts=Shard(1)),
            "up": columns(input_layouts=Shard(1)),
            "down": rows(output_layouts=Shard(1)),
        }
        styles.parallelize_module(block, mesh, plan)


def keep_stage(model, stage):
    del model.blocks[str(1 - stage)]
    for name in ("norm", "head") if stage == 0 else ("embedding",):
        setattr(model, name, None)


def build(args, mesh):
    torch.manual_seed(args.seed)
    model, is_sharded = Model().to(DEVICE), mesh["data"].size() > 1
    if args.precision != "bf16":
        convert(model, args.precision, gather_in_fp8=is_sharded and args.precision == "tensorwise")
    if args.pipeline:
        keep_stage(model, mesh["model"].get_local_rank())
    else:
        split_tensors(model, mesh["model"], exchange_in_fp8=args.precision == "tensorwise" and EXCHANGES_FP8)
    for module in (*model.blocks.values(), model) if is_sharded else ():
        fully_shard(module, mesh=mesh["data"], mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model


def runner(model, mesh, pipeline):
    """A function from rows of tokens to their loss, which on a pipeline's first stage is zero."""

    def whole(rows, training):
        with torch.set_grad_enabled(training):
            loss = loss_of(model(rows[:, :-1]), rows[:, 1:])
        if training:
            loss.backward()
        return loss.detach() / mesh.size()

    def staged(rows, training):
        losses, run = [], schedule.step if training else torch.no_grad(schedule.eval)
        run(target=rows[:, 1:], losses=losses) if stage.is_last else run(rows[:, :-1])
        return sum(losses, torch.zeros((), device=DEVICE)).detach() / MICRO_BATCHES / mesh["data"].size()

    if not pipeline:
        return whole
    stage = PipelineStage(
        model, mesh["model"].get_local_rank(), 2, torch.device(DEVICE), group=mesh["model"].get_group()
    )
    schedule = ScheduleGPipe(stage, MICRO_BATCHES, loss_fn=loss_of)
    return staged


def log(step, name, share):
    distributed.all_reduce(share)
    if distributed.get_rank() == 0:
        print(f"step {step} | {name} {share.item():.6f}", flush=True)


def train(args, mesh, model):
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, args.steps)
    (rows, held_out), run, data = windows(), runner(model, mesh, args.pipeline), mesh["data"]
    order = torch.randint(
        len(rows), (args.steps, data.size(), BATCH), generator=torch.Generator().manual_seed(args.seed)
    )
    for step, chosen in enumerate(order[:, data.get_local_rank()], start=1):
        loss = run(rows[chosen], training=True)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        log(step, "loss", loss)
    batches = held_out[data.get_local_rank() :: data.size()].split(BATCH)
    log(args.steps, "val_loss", sum(run(batch, training=False) for batch in batches) / len(batches))


def main():
    parser = argparse.ArgumentParser()
    recipes = ["tensorwise", "rowwise", "rowwise_with_gw_hp"]
    parser.add_argument("--precision", choices=["bf16", *recipes], default="tensorwise")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--pipeline", action="store_true", help="two stages, in the place of two tensor-parallel ranks")
    args = parser.parse_args()

    # Each pair of ranks holds one model, and FSDP2 shards it over the pairs.
    mesh = init_device_mesh(DEVICE, (int(os.environ["WORLD_SIZE"]) // 2, 2), mesh_dim_names=("data", "model"))
    model = build(args, mesh)
    with fp8gate.attach(model):
        train(args, mesh, model)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
