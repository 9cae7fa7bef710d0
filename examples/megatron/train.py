"""A Megatron-Core GPT on Transformer Engine, with the distributed optimiser. It needs GPUs; start it with torchrun."""

import argparse
import os
import sysconfig
from pathlib import Path

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import distributed

import fp8gate

LENGTH, BATCH, MICRO_BATCHES, RATE = 256, 32, 2, 3e-4
FORMATS = {"delayed": "hybrid", "tensorwise": "hybrid", "blockwise": "e4m3"}


def windows():
    """Of bytes from Python's own library: those to train on, and those held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    tokens = torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8).long()
    rows = tokens.unfold(0, LENGTH + 1, LENGTH + 1).cuda()
    return rows[torch.arange(len(rows)) % 32 > 0], rows[::32][: 8 * BATCH]


def build(config):
    spec = get_gpt_layer_with_transformer_engine_spec()
    gpt = GPTModel(config, spec, vocab_size=256, max_sequence_length=LENGTH, position_embedding_type="rope").cuda()
    # What gradient_accumulation_fusion does for Transformer Engine's layers. Megatron's own would need APEX for it.
    for module in gpt.modules():
        if hasattr(module, "fuse_wgrad_accumulation"):
            module.fuse_wgrad_accumulation = True
    sharding = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    model = DistributedDataParallel(config, sharding, Float16Module(config, gpt))
    settings = OptimizerConfig(
        lr=RATE, weight_decay=0.1, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True
    )
    return gpt, model, get_megatron_optimizer(settings, [model], use_gloo_process_groups=False)


def loss_of(model, rows):
    return model(rows[:, :-1], None, None, labels=rows[:, 1:]).float().mean()


def log(step, values):
    if distributed.get_rank() == 0:
        print(f"step {step} | " + " | ".join(f"{name} {value:.6f}" for name, value in values.items()), flush=True)


def evaluate(gpt, model, config, held_out):
    """In the run's own precision, and with the same weights in BF16."""
    losses, fp8 = {}, config.fp8
    model.eval()
    for name, config.fp8 in (("val_loss_in_bf16", None), ("val_loss", fp8)):
        gpt.set_is_first_microbatch()
        with torch.no_grad():
            losses[name] = float(torch.stack([loss_of(model, rows) for rows in held_out.split(BATCH)]).mean())
    model.train()
    return losses


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--precision", choices=["bf16", *FORMATS], default="tensorwise")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--warmup", type=int, default=0)
    args = parser.parse_args()

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    torch.manual_seed(args.seed)
    model_parallel_cuda_manual_seed(args.seed + 1)
    config = TransformerConfig(
        num_layers=6,
        hidden_size=512,
        ffn_hidden_size=1536,
        num_attention_heads=8,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        fp8_amax_history_len=1024,
        fp8_amax_compute_algo="max",
    )
    gpt, model, optimiser = build(config)
    fp8gate.attach(model)

    train, held_out = windows()
    order = torch.randint(len(train), (args.steps, distributed.get_world_size(), BATCH))
    log(0, evaluate(gpt, model, config, held_out))
    for step, rows in enumerate(order, start=1):
        if args.precision != "bf16" and step == args.warmup + 1:
            config.fp8, config.fp8_recipe = FORMATS[args.precision], args.precision
        for group in optimiser.param_groups:
            group["lr"] = RATE * min(10 * step / args.steps, (args.steps - step + 1) / (0.9 * args.steps))
        model.zero_grad_buffer()
        optimiser.zero_grad()
        gpt.set_is_first_microbatch()  # Has Transformer Engine cast the updated weights.
        loss = 0.0
        for part in train[rows[distributed.get_rank()]].chunk(MICRO_BATCHES):
            (share := loss_of(model, part) / MICRO_BATCHES).backward()
            loss += share.detach()
        finalize_model_grads([model])
        _, norm, _ = optimiser.step()
        log(step, {"loss": loss.item(), "grad norm": float(norm)})
    log(args.steps, evaluate(gpt, model, config, held_out))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
