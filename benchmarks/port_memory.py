"""The peak memory of `fp8gate port` on 4 GB checkpoints: see docs/measurements/features.md. It needs 12 GB of disk.

python benchmarks/port_memory.py [FOLDER]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

WIDTH, FFN_WIDTH, VOCABULARY = 4096, 14336, 32000
LAYERS = {"bf16": 8, "fp8": 16}
"""Each gives 4 GB."""


def write(folder, kind):
    """A Llama with random weights, in one file."""
    import torch
    import transformers

    from fp8gate.stages.serving.checkpoint.safetensors_io import PIECE, Stored, Writer

    sizes = {"hidden_size": WIDTH, "intermediate_size": FFN_WIDTH, "vocab_size": VOCABULARY, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(num_hidden_layers=LAYERS[kind], architectures=["LlamaForCausalLM"], **sizes)
    with torch.device("meta"):
        shapes = {name: tuple(each.shape) for name, each in transformers.LlamaForCausalLM(config).state_dict().items()}
    file, plan = Path(folder, "model.safetensors"), []
    for name, shape in shapes.items():
        in_fp8 = kind == "fp8" and name.endswith("_proj.weight")
        plan.append(Stored(name, torch.float8_e4m3fn if in_fp8 else torch.bfloat16, shape, file))
        if in_fp8:
            plan.append(Stored(f"{name}_scale_inv", torch.float32, (shape[0] // 128, shape[1] // 128), file))
            config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config.save_pretrained(folder)
    values, writer = torch.randn(PIECE), Writer(plan, {file: {}})
    pieces = {torch.bfloat16: values.bfloat16(), torch.float32: values.abs()}
    pieces[torch.float8_e4m3fn] = (80 * values).clamp(-448, 448).to(torch.float8_e4m3fn)
    for each in plan:
        for first in range(0, each.count, PIECE):
            writer.append(each.name, pieces[each.dtype][: each.count - first])
    writer.finish()
    print(f"{kind}: {file.stat().st_size / 1e9:.2f} GB, largest tensor {max(each.size for each in plan) / 1e9:.2f} GB")


def measure(source, destination, *options):
    command = [sys.executable, "-m", "fp8gate", "port", source, destination, *options]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    peak, seconds = used.ru_maxrss * 1024 / 1e9, used.ru_utime + used.ru_stime
    print(f"{source.name} {' '.join(options)}: peak {peak:.2f} GB resident, {seconds:.0f} s of CPU", flush=True)


def main():
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        bf16, fp8, first, second = (Path(scratch, name) for name in ("bf16", "fp8", "fnuz", "ocp"))
        # In a process of its own: a child's peak starts at its parent's size.
        subprocess.run([sys.executable, __file__, "--write", bf16, "bf16"], check=True)
        for weights in ("tensor", "block"):
            measure(bf16, first, "--to", "fnuz", "--weights", weights)
            shutil.rmtree(first)
        shutil.rmtree(bf16)
        subprocess.run([sys.executable, __file__, "--write", fp8, "fp8"], check=True)
        measure(fp8, first, "--to", "fnuz")
        measure(first, second, "--to", "ocp")


if __name__ == "__main__":
    write(*sys.argv[2:]) if sys.argv[1:2] == ["--write"] else main()
