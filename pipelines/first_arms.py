"""Finding a set-up's mistakes before they cost more than its first arms."""

import os
import re
from collections.abc import Sequence

from fp8gate.conf.schema import Config
from fp8gate.pipelines.target import Target
from fp8gate.validation.arms import BASELINE, Arm, Request
from fp8gate.validation.rules.set_up import require_fit

QUOTED, PATH = re.compile(r"""(?<=['"])[^'"\n]{1,1000}(?=['"])"""), re.compile(r"[\w.+@/-]*[./][\w.+@/-]*\w")
"""How an error may name a file."""


class FirstArms:
    """Says which baseline to train ahead of the other arms, and whether those may follow."""

    def __init__(self, config: Config) -> None:
        self._own_loop = config.engine.built_in_loop
        self._wanted = 1 if self._own_loop else 2
        """Only a second seed shows whether another trainer's data order depends on it."""
        self._checked: list[Arm] = []
        self.refused = False

    def next_for(self, requests: Sequence[Request]) -> Request | None:
        """The baseline of the first of these that is a whole run of a seed that has not been checked."""
        seen = [arm.request.seed for arm in self._checked]
        if self.refused or len(seen) == self._wanted:
            return None
        whole = (each for each in requests if not each.variant and each.seed not in seen)
        baselines = (Request(BASELINE, each.seed, each.steps) for each in whole)
        # fp8gate's own loop may train a model only to serve it, which needs no baseline.
        return next((each for each in baselines if each in requests or not self._own_loop), None)

    def check(self, baseline: Arm | None) -> None:
        """None stands for one that crashed, which has been reported."""
        self.refused = True
        if baseline:
            require_fit([*self._checked, baseline])
            self._checked.append(baseline)
            self.refused = False


def with_missing_files(message: str, target: Target) -> str:
    """An error, with the cure if it names a file that the working tree has and the commit's checkout lacks."""
    if not target.out_of_bounds:
        return message
    named = [getattr(target.config.data, "path", None), *getattr(target.config.engine, "inputs", ())]
    for word in (
        *QUOTED.findall(message),
        *PATH.findall(message),
        *(each for each in named if each and each in message),
    ):
        path = os.path.relpath(os.path.join(target.directory, word), target.directory)
        own = os.path.normpath(target.again.repo.resolve() / path)
        in_working_tree = own.startswith(f"{target.out_of_bounds}/") and os.path.exists(own)
        if in_working_tree and not os.path.exists(target.directory / path):
            setting = "data.path" if target.config.engine.built_in_loop else "engine.command and engine.inputs"
            return (
                f"{path} is not in the commit, since git ignores it or it was never added, and --commit runs in a "
                f"fresh checkout; name it by its absolute path, {own}, in {setting}. The error was: {message}"
            )
    return message
