"""`plan` against training steps that it was not calibrated on: python benchmarks/plan_check.py BLOCK.json FOLDER

BLOCK.json is a report of `fp8gate bench step --modes compiled,eager`. A step is run unless FOLDER has its report.
"""

import json
import sys
from pathlib import Path

from fp8gate.conf.decoder import Decoder
from fp8gate.pipelines import cli
from fp8gate.pipelines.cli.bench.records import table
from fp8gate.stages.tools.capacity import measurements
from fp8gate.stages.tools.capacity.job import PlannedTraining
from fp8gate.stages.tools.capacity.planning import GIB, project
from fp8gate.stages.tools.capacity.projection import total

# Width, FFN width, heads, KV heads, layers, vocabulary; batch, sequence; recipe, mode.
CASES = {
    "A": ((2048, 8192, 16, 4, 12, 32768), 8, 2048, "tensorwise", "eager"),
    "B": ((5120, 13824, 40, 40, 4, 32000), 2, 4096, "blockwise", "compiled"),
    "C": ((3072, 8192, 24, 8, 8, 128256), 1, 8192, "delayed", "eager"),
}
KEYS = ("width", "ffn_width", "heads", "kv_heads", "layers", "vocabulary")


def main(calibration: Path, folder: Path) -> None:
    found = measurements.read([(str(calibration), json.loads(calibration.read_text()))])
    rows = [["Case", "Contender", "Projected, ms", "Measured, ms", "Error", "Projected, GiB", "Measured, GiB", "Error"]]
    for name, (sizes, batch, sequence, recipe, mode) in CASES.items():
        shape, file = dict(zip(KEYS, sizes, strict=True)), folder / f"{name}.json"
        if not file.exists():
            flags = {"shape": ",".join(f"{key}={size}" for key, size in shape.items()), "batch": batch}
            flags |= {"sequence": sequence, "backends": "native", "recipes": recipe, "modes": mode, "json": file}
            cli.main(
                ["bench", "step", "--whole", "--rounds=3", "--no-mlflow", *(f"--{k}={v}" for k, v in flags.items())]
            )
        job = PlannedTraining(shape=Decoder(**shape), batch=batch, sequence=sequence)
        for point in json.loads(file.read_text())["bench"]["points"]:
            projection = project(job, found, point["recipe"], point["backend"], point["mode"])
            row = [name, str(projection.block.point.contender)]
            for parts, measured, unit in ((projection.time, "seconds", 1e-3), (projection.memory, "peak_bytes", GIB)):
                pair = total(parts) / unit, point[measured] / unit
                row += [f"{pair[0]:.1f}", f"{pair[1]:.1f}", f"{pair[0] / pair[1] - 1:+.1%}"]
            rows.append(row)
    print(table(rows))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
