"""Training logs, read into named curves whatever their format.

log = read_log(Path("train.log"), also=["grad norm"])
log.held_out(), log.training(), log.curve("grad norm")
"""

from fp8gate.validation.logs.folders import read_log, read_runs
from fp8gate.validation.logs.log import Log, Note

__all__ = ["Log", "Note", "read_log", "read_runs"]
