"""The time and memory of `fp8gate inspect` on long, generated logs: the figures of docs/measurements/features.md.

python benchmarks/log_reading.py [STEPS]
"""

import math
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

RECORD = '{{"step": {s}, "loss": {t:.4f}, "grad_norm": 1.25, "learning_rate": 0.0003}}'
FORMATS = {
    "CSV": ("step,loss,grad_norm,lr\n", "{s},{t:.6f},1.25,0.0003\n", ""),
    "JSON Lines": ("", RECORD + "\n", ""),
    "`trainer_state.json`": ('{"log_history": [\n', RECORD + ",\n", "{}]}\n"),
    "Megatron console": (
        "",
        " iteration {s:8}/{n:8} | consumed samples: {s:12} | elapsed time per iteration (ms): 812.3 | lm loss: {t:E} |"
        " loss scale: 1.0 | grad norm: 1.250 | number of skipped iterations:   0 | number of nan iterations:   0 |\n",
        "",
    ),
    "torchtitan console": ("", "[titan] INFO - step: {s:2}  loss: {t:8.5f}  grad_norm: 1.25  tps: 7,282\n", ""),
    "Hugging Face console": (
        "",
        "{{'loss': {t:.4f}, 'grad_norm': 1.25, 'epoch': 0.5}}\n 50%|#####     | {s}/{n} [01:00<01:00, 1.00it/s]\n",
        "",
    ),
    "mllog": ("", ':::MLLOG {{"key": "train_loss", "value": {t:.6f}, "metadata": {{"samples_count": {s}}}}}\n', ""),
}


def main() -> None:
    steps = int(sys.argv[1]) if sys.argv[1:] else 250_000
    print("| Format | File | CPU time | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (head, line, tail) in FORMATS.items():
            log, noise = Path(folder, "log"), random.Random(0)
            with log.open("w") as file:
                file.write(head)
                for step in range(1, steps + 1):
                    file.write(line.format(s=step, n=steps, t=noise.gauss(3 + 5 * math.exp(-5 * step / steps), 0.01)))
                file.write(tail)
            process = subprocess.Popen([sys.executable, "-m", "fp8gate", "inspect", log], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            figures = f"{usage.ru_utime + usage.ru_stime:.1f} s | {usage.ru_maxrss / 1024:.0f} MiB"
            print(f"| {name} | {log.stat().st_size / 2**20:.0f} MiB | {'not passed' if status else figures} |")


if __name__ == "__main__":
    main()
