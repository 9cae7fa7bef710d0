"""Calibrate a public model, port it both ways, judge it, and load it in transformers: the serving figures.

python benchmarks/serving_model.py FOLDER [--tokens N]
"""

import argparse
import json
import math
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from fp8gate.pipelines.cli import main as fp8gate
from fp8gate.pipelines.settings import load_config
from fp8gate.stages.serving.evaluation import held_out_windows, judge_serving
from fp8gate.stages.training.data.corpus import python_source
from fp8gate.stages.training.environment import choose_device
from fp8gate.stages.training.workload import open_workload
from fp8gate.validation.findings import Report
from fp8gate.validation.rules.serving import table

CALIBRATION_TOKENS = 4096
LENGTH = 256


def judge(title, model, data, *overrides):
    settings = ["stages=[serving]", "model=hf", f"model.name={model}", "model.pretrained=true", "data=text"]
    settings += [f"data.path={data}", f"train.sequence_length={LENGTH}", *overrides]
    config = load_config([f"serving.calibration_tokens={CALIBRATION_TOKENS}", *settings])
    device = choose_device(config.device)
    workload = open_workload(config, device)
    findings = judge_serving(config, workload, device, "checkpoint")
    print(f"\n{title}: {Report(findings).verdict}")
    print(*("  ".join(row) for row in table(findings)), sep="\n")
    print(*(f"{each.status} {each.check} {each.value}: {each.message}" for each in findings), sep="\n", flush=True)
    return {each.check: each for each in findings}, held_out_windows(config, workload)


@torch.no_grad()
def loss_in_transformers(folder, windows):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = (model(batch[:, :-1]).logits.flatten(0, 1) for batch in windows.split(4))
    losses = map(torch.nn.functional.cross_entropy, logits, (batch[:, 1:].flatten() for batch in windows.split(4)))
    return float(torch.stack(list(losses)).mean())


def port(*arguments):
    if fp8gate(["port", *map(str, arguments)]):
        raise SystemExit("the port failed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, for the checkpoints")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8192)
    args = parser.parse_args()
    args.folder.mkdir(parents=True)
    model = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    data, ocp, fnuz, back, relabelled = (args.folder / name for name in ("data.jsonl", "ocp", "fnuz", "back", "wrong"))
    data.write_text("".join(json.dumps({"text": each.decode(errors="replace")}) + "\n" for each in python_source(0)))

    port(model, ocp, "--to", "ocp", "--calibrate", data, "--calibration-tokens", CALIBRATION_TOKENS)
    port(ocp, fnuz, "--to", "fnuz")
    port(fnuz, back, "--to", "ocp")
    before, after = (load_file(each / "model.safetensors") for each in (ocp, back))
    same = sum(torch.equal(each.float(), after[name].float()) for name, each in before.items())
    print(f"After OCP, FNUZ and OCP again, {same} of {len(before)} tensors are equal")

    tokens = f"serving.tokens={args.tokens}"
    found, windows = judge("Static activations", model, data, f"serving.checkpoint={fnuz}", tokens)
    predicted, loaded = found["ocp_kv/loss"].details, loss_in_transformers(back, windows)
    apart = 100 * math.log(loaded / predicted["fp8"])
    print(f"Loss: BF16 {predicted['bf16']:.4f}, predicted {predicted['fp8']:.4f}, loaded {loaded:.4f} ({apart:+.3f}%)")
    judge("Dynamic activations", model, data, tokens, "serving.variants=[ocp]")

    shutil.copytree(ocp, relabelled)
    in_fp8 = {name: each for name, each in before.items() if each.dtype == torch.float8_e4m3fn}
    wrong = {name: each.view(torch.float8_e4m3fnuz) for name, each in in_fp8.items()}
    save_file(before | wrong, relabelled / "model.safetensors")
    few = ("serving.variants=[fnuz]", f"serving.tokens={8 * LENGTH}")
    judge("Relabelled", model, data, f"serving.checkpoint={relabelled}", *few)


if __name__ == "__main__":
    main()
