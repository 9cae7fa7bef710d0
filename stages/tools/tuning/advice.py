"""From a finished search to its report."""

from dataclasses import asdict, replace
from typing import Any

from fp8gate.stages.tools.tuning.search import PASSING, Search
from fp8gate.stages.tools.tuning.trials import Standing, Trial
from fp8gate.validation.findings import Finding, Report, Status
from fp8gate.validation.wording import some

STAGE = "tuning"
STAY = "stay in BF16"
BY_SHARE = "timings are emulated here, so the choices are ranked by their share of the GEMM FLOPs in FP8, not by speed"


def advise(search: Search) -> Report:
    """Run the search. Its `settings` are empty unless a choice was confirmed."""
    chosen, trials = search.run(), search.trials
    advice = _recommend(search, chosen) if chosen else _explain(search)
    findings = [advice, *_notes(search)]
    if chosen and (share := chosen.fp8_share) is not None and share < search.least_share:
        floor = f"the gate's default policy asks for {search.least_share:.0%}; lower least_fp8_share in a --policy file"
        message = f"{share:.0%} of the GEMM FLOPs are left in FP8, and {floor}"
        findings.append(Finding(STAGE, "note", chosen.choice.recipe, Status.WARN, message, required=False))
    if chosen and chosen.choice.alters_a_standard_recipe(search.config):
        message = (
            f"the gate's default policy refuses a changed recipe under the name {chosen.choice.recipe}, which your "
            "trainer is given; set allow_altered_recipes in a --policy file, or give the recipe a name of its own"
        )
        findings.append(Finding(STAGE, "note", chosen.choice.recipe, Status.WARN, message, required=False))
    tried = [each for each in trials.known.values() if each.standing is not Standing.UNAVAILABLE]
    stay = advice.status is Status.FAIL
    shipped = None if stay else chosen
    extra = {
        "settings": shipped.choice.overrides(search.config) if shipped else [],
        "values": shipped.choice.values(search.config) if shipped else {},
        "stay_in_bf16": stay,
        "ranked_by": "fp8_share" if search.emulated else "speed",
        "candidates": [_entry(search, each) for each in sorted(tried, key=search.merit, reverse=True)],
        "budget": trials.budget,
        "spent": trials.spent,
        "device_hours": trials.device_hours,
        "search_seeds": trials.searched_seeds,
        "confirmation_seeds": trials.confirming_seeds,
        "confirmation": [asdict(each) for each in chosen.findings] if chosen else [],
    }
    return Report(findings, extra=extra)


def _recommend(search: Search, chosen: Trial) -> Finding:
    assert chosen.gap
    message = f"{chosen.choice} passed again on new seeds; {chosen.gap.message}"
    advice = Finding(STAGE, "advice", chosen.choice.recipe, Status.PASS, message, search.merit(chosen))
    if not (speed := chosen.net_speed or chosen.speed):
        return advice
    advice = replace(advice, message=f"{message}; {speed.message}")
    if search.emulated or speed.details["lower"] > 1:
        return advice
    if not search.merit(chosen) > 1:
        return replace(advice, status=Status.FAIL, message=f"{STAY}: {advice.message}")
    doubt = f"{STAY} unless more seeds or throughput.rounds show that FP8 pays"
    return replace(advice, status=Status.INCONCLUSIVE, message=f"{doubt}: {advice.message}")


def _explain(search: Search) -> Finding:
    """Why there is no choice."""

    def advice(status: Status, message: str) -> Finding:
        return Finding(STAGE, "advice", "bf16", status, message)

    known = list(search.trials.known.values())
    sound = [each for each in known if not each.broken]
    if known and not sound:
        return advice(Status.INCONCLUSIVE, "no recipe ran correctly, so mend that first; `fp8gate run` shows more")
    timed = [each for each in sound if each.speed and not each.emulated]
    if search.ran_out or any(each.standing is Standing.PASSED and search.merit(each) > 1 for each in known):
        spent = f"{search.trials.spent:.3g} of {search.trials.budget:g} runs"
        cure = "raise --budget, or name fewer recipes" if search.ran_out else "run `fp8gate calibrate`"
        return advice(Status.INCONCLUSIVE, f"no choice was confirmed in {spent}; {cure}")
    passed = [each for each in timed if each.standing in PASSING]
    if passed or (timed and not any(search.merit(each) > 1 for each in timed)):
        fastest = max(passed or timed, key=search.merit)
        speed = fastest.net_speed or fastest.speed
        assert speed
        which = "of those that pass, the fastest" if passed else "the fastest"
        return advice(Status.FAIL, f"{STAY}: FP8 does not pay here; {which} is {fastest.choice}, at {speed.message}")
    if undecided := [each for each in sound if each.standing is Standing.OPEN]:
        nearest = max(undecided, key=search.merit)
        cure = "allow more seeds in parity.looks; `fp8gate calibrate` says how many"
        return advice(
            Status.INCONCLUSIVE, f"no choice was shown to pass; {cure}. For {nearest.choice}: {nearest.reason}"
        )
    if not search.can_keep_layers:
        return advice(Status.INCONCLUSIVE, "no recipe passes with these layers in FP8, and no others could be tried")
    return advice(
        Status.FAIL, f"{STAY}: no choice that could pay is within the margin of {search.config.parity.margin:g}%"
    )


def _notes(search: Search) -> list[Finding]:
    known = list(search.trials.known.values())
    notes = [("tune", BY_SHARE)] * (search.emulated and any(not each.broken for each in known))
    broken = {each.choice.recipe: each for each in reversed(known) if each.broken}
    notes += [(recipe, f"{each.choice} was left out: {each.reason}") for recipe, each in broken.items()]
    if not search.emulated and (emulated := {each.choice.recipe for each in known if each.emulated}):
        notes.append(("tune", f"left out, since they run emulated here: {', '.join(sorted(emulated))}"))
    if known and not any(each.errors or each.broken for each in known):
        notes.append(("tune", "no layer was probed, so only recipes were tried; call fp8gate.attach in the trainer"))
    elif not search.can_keep_layers:
        coarse = some(sorted({layer for each in known for layer in each.blamed}), 5)
        cure = "put {exclude} in engine.command, and have the trainer keep the layers that it names in BF16"
        notes.append(
            ("tune", f"only recipes were tried{f', though FP8 is too coarse for {coarse}' * bool(coarse)}; {cure}")
        )
    if search.ran_out:
        notes.append(("tune", "the budget ended the search, so a larger --budget may find a better choice"))
    return [Finding(STAGE, "note", subject, Status.WARN, message, required=False) for subject, message in notes]


def _entry(search: Search, trial: Trial) -> dict[str, Any]:
    def interval(finding: Finding | None) -> list[float | None] | None:
        return [finding.value, finding.details["lower"], finding.details["upper"]] if finding else None

    real = not trial.emulated
    return {
        "recipe": trial.choice.recipe,
        "in_bf16": trial.choice.in_bf16,
        "settings": trial.choice.overrides(search.config),
        "standing": str(trial.standing),
        "reason": trial.reason,
        "fp8_share": trial.fp8_share,
        "gap": interval(trial.gap),
        "first_gap": trial.lone_gap,
        "largest_error": max(trial.errors.values(), default=None),
        "speedup": interval(trial.speed) if real else None,
        "net_speedup": interval(trial.net_speed) if real else None,
    }
