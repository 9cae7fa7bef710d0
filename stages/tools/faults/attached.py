"""Running a trainer under `attach`, so that a fault is tried against both drivers of the probes."""

from dataclasses import asdict, replace

from fp8gate.stages.training.attach.attachment import Attachment
from fp8gate.stages.training.trainer import Trainer
from fp8gate.validation.arms import BASELINE
from fp8gate.validation.attestation import Order
from fp8gate.validation.findings import Finding

ATTACHED = "attach"
"""The stage under which its findings stand."""


def under_attach(trainer: Trainer, steps: int) -> list[Finding]:
    """The trainer as a user's own loop, in FP8 from its first step, of which `attach` knows only the model."""
    backend, layers = trainer.backend, trainer.config.layers
    if backend:
        trainer.switch(backend)
    order = Order(
        precision=backend.recipe.name if backend else BASELINE,
        recipe=asdict(backend.recipe) if backend else None,
        steps=steps,
        interval=steps,
        include=list(layers.include),
        exclude=list(layers.exclude),
    )
    with Attachment([trainer.model], order, None) as attachment:
        for _ in range(steps):
            trainer.step()
        return [replace(each, stage=ATTACHED) for each in attachment.report().findings]
