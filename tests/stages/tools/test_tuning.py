"""The search and the real stages, on a made-up model whose layers' harm is known."""

import zlib
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fp8gate.pipelines.cli.commands.daily.tune import _as_yaml, print_advice
from fp8gate.pipelines.settings import load_config
from fp8gate.pipelines.target import Arguments
from fp8gate.pipelines.tracking.flow_evidence import _departures
from fp8gate.stages.tools.tuning.advice import advise
from fp8gate.stages.tools.tuning.choice import Choice
from fp8gate.stages.tools.tuning.search import Search, _fewest
from fp8gate.stages.tools.tuning.trials import Trials
from fp8gate.validation.arms import Arm
from fp8gate.validation.curve import Curve
from fp8gate.validation.errors import CannotJudge
from fp8gate.validation.findings import Finding, Report, Status

LAYERS = [f"blocks.{block}.{name}" for block in range(6) for name in ("qkv", "out", "up", "down")]
SETTINGS = ["train.steps=40", "stages=[convergence]", "recipes=[tensorwise,blockwise]", "parity.margin=0.5"]
STEPS, SLOPE = 40, 0.1
"""The baseline's loss falls as the steps to the power of -SLOPE."""


@dataclass
class World:
    harms: dict = field(default_factory=dict)
    """By layer, what it adds to the gap."""
    errors: dict = field(default_factory=dict)
    savings: dict = field(default_factory=dict)
    """By recipe, the share of a step's time that it saves with every GEMM in FP8. Empty for emulated timings."""
    immune: tuple = ()
    """The recipes that every layer can take."""
    faulty: tuple = ()
    faulty_seeds: range = range(0)
    """Those on which blocks.2.up gets a wrong gradient, if it is in FP8."""
    wgrad_harm: float = 0.0
    unlucky_seeds: range = range(0)
    trained: set = field(default_factory=set)

    def in_fp8(self, config):
        first, last = config.layers.first_blocks_in_bf16, config.layers.last_blocks_in_bf16
        inner = LAYERS[4 * first : len(LAYERS) - 4 * last]
        return [name for name in inner if not any(fnmatchcase(name, each) for each in config.layers.exclude)]

    def share(self, config, recipe):
        gemms = sum(map(config.recipe[recipe].in_fp8, ("fprop", "dgrad", "wgrad")))
        return 0.9 * len(self.in_fp8(config)) / len(LAYERS) * gemms / 3

    def gap(self, config, recipe):
        wgrad = self.wgrad_harm * config.recipe[recipe].in_fp8("wgrad") * len(self.in_fp8(config)) / len(LAYERS)
        return 0.05 + (recipe not in self.immune) * (
            wgrad + sum(self.harms.get(each, 0) for each in self.in_fp8(config))
        )

    def arm(self, config, request):
        name, gap, curves, manifest, findings = request.precision, 0.0, {}, {}, []
        key = repr((request, (config.layers, config.recipe[name]) if name != "bf16" else None))
        self.trained.add((key, request.own_steps, request.seed))
        if name != "bf16":
            noise = np.random.default_rng(zlib.crc32(key.encode())).normal(0, 0.003 if request.fork else 0.03)
            left = (request.steps - max(request.fork, 1)) / (request.steps - 1)
            gap = left * (self.gap(config, name) + (request.seed in self.unlucky_seeds)) + noise
            errors = {} if name in self.immune else self.errors
            for layer in self.in_fp8(config):
                error = errors.get(layer, 0.04 + zlib.crc32(layer.encode()) % 100 / 10_000)
                curves[f"layers/{layer}/fprop/error"] = ([request.steps], [error])
            manifest = {"fp8_share": self.share(config, name), "emulated": not self.savings}
            findings = [Finding("convergence", "layers", name, Status.FAIL, "a wrong GEMM")] * (name in self.faulty)
            if request.seed in self.faulty_seeds and "blocks.2.up" in self.in_fp8(config):
                findings = [Finding("convergence", "gradient_sums", name, Status.FAIL, "a wrong gradient")]
        end = (2 + 0.01 * (request.seed % 7)) * (request.steps / STEPS) ** -SLOPE * np.exp(gap / 100)
        curves["train/loss"] = (range(1, request.steps + 1), np.linspace(5, end, request.steps))
        curves |= dict.fromkeys(("held_out/loss", "held_out/loss_in_bf16"), ([0, request.steps], [5, end]))
        curves = {key: Curve(key, np.array(steps), np.array(values)) for key, (steps, values) in curves.items()}
        return Arm(Path(key), request, manifest | {"seconds": 1.0, "bf16_steps": 1}, curves, findings)

    def work(self, config):
        arms = {}

        def run(jobs, doing):
            speed = 1 / (1 - self.savings.get(name := config.recipes[0], -1) * self.share(config, name))
            details = {"lower": speed - 0.01, "upper": speed + 0.01, "emulated": not self.savings}
            return {jobs[0].name: [Finding("throughput", "speed", name, Status.PASS, "timed", speed, details=details)]}

        return SimpleNamespace(
            config=config,
            arms=arms,
            setup=SimpleNamespace(emulated=()),
            report=Report([]),
            stopped=False,
            say=lambda line: None,
            expect=lambda work: None,
            noting_errors=lambda *_: nullcontext(),
            train=lambda requests, doing: arms.update({each: self.arm(config, each) for each in requests}),
            run=run,
        )

    def tune(self, *overrides, budget=100):
        """The report, and the config that `run` would have with its settings."""
        report = advise(Search(Trials(load_config([*SETTINGS, *overrides]), self.work, budget)))
        return report, load_config([*SETTINGS, *overrides, *report.extra["settings"]])


@pytest.mark.parametrize("design", ["whole", "forks"])
@pytest.mark.parametrize("bad", [[], ["blocks.2.up"], ["blocks.0.qkv", "blocks.3.down", "blocks.5.out"]])
def test_the_layers_that_the_probes_blame_stay_in_bf16_and_no_others(bad, design):
    world = World(harms=dict.fromkeys(bad, 2.0), errors=dict(zip(bad, (0.9, 0.3, 0.6), strict=False)))
    report, config = world.tune(f"parity.design={design}")
    assert (report.verdict, set(LAYERS) - set(world.in_fp8(config))) == ("pass", set(bad))
    assert any("fork-" in key for key, *_ in world.trained) == (design == "forks")
    assert set(report.extra["confirmation_seeds"]).isdisjoint([*report.extra["search_seeds"], *range(1000)])
    assert any("ranked by their share" in each.message for each in report.findings)


@pytest.mark.parametrize("harm", [0.8, 5.0])
@pytest.mark.parametrize("bad", [["blocks.2.up"], ["blocks.1.qkv", "blocks.4.down"]])
def test_layers_whose_errors_look_usual_are_found_by_their_harm(bad, harm):
    world = World(harms=dict.fromkeys(bad, harm))
    report, config = world.tune()
    assert (report.verdict, set(LAYERS) - set(world.in_fp8(config))) == ("pass", set(bad))


def test_a_recipe_that_can_take_every_layer_is_preferred():
    report, _ = World(harms={"blocks.2.up": 2}, errors={"blocks.2.up": 0.6}, immune=("blockwise",)).tune()
    assert report.extra["settings"] == ["recipes=[blockwise]"]


def test_real_timings_choose_the_faster_recipe_even_with_a_layer_less(capsys):
    savings = {"tensorwise": 0.3, "blockwise": 0.2}
    world = World(harms={"blocks.2.up": 2}, errors={"blocks.2.up": 0.6}, immune=("blockwise",), savings=savings)
    report, config = world.tune()
    assert (config.recipes, len(world.in_fp8(config)), report.extra["ranked_by"]) == (("tensorwise",), 23, "speed")
    chosen = next(each for each in report.extra["candidates"] if each["standing"] == "confirmed")
    tokens = np.exp(chosen["gap"][0] / 100 / SLOPE)
    assert chosen["net_speedup"][0] == pytest.approx(1 / (1 - 0.3 * 0.9 * 23 / 24) / tokens)

    print_advice(report, Arguments())
    out = capsys.readouterr().out
    assert "at equal quality" in out
    assert (
        "recipes: [tensorwise]\nlayers:\n  exclude: ['*head', output, '*embed*', '*router*', '*.gate', blocks.2.up]"
        in out
    )


def test_harm_in_every_wgrad_keeps_that_gemm_in_bf16():
    world = World(wgrad_harm=2.0)
    _, config = world.tune()
    assert (config.recipe[config.recipes[0]].wgrad, world.in_fp8(config)) == ("bf16", LAYERS)


def test_harm_in_the_last_block_keeps_that_block_in_bf16():
    _, config = World(harms=dict.fromkeys(LAYERS[-4:], 0.7)).tune()
    assert (config.layers.last_blocks_in_bf16, config.layers.first_blocks_in_bf16) == (1, 0)


@pytest.mark.parametrize(
    ("world", "words"),
    [
        (World(savings={"tensorwise": -0.1, "blockwise": -0.2}), "does not pay"),
        (World(savings={"tensorwise": 0.02, "blockwise": 0.02}, harms={"blocks.0.up": 0.25}), "at equal quality"),
        (World(harms=dict.fromkeys(LAYERS, 4.0)), "within the margin"),
    ],
)
def test_it_says_to_stay_in_bf16(world, words):
    report, _ = world.tune(budget=300)
    assert (report.verdict, report.extra["settings"], report.extra["stay_in_bf16"]) == ("fail", [], True)
    assert report.reason.startswith("bf16: stay in BF16")
    assert words in report.reason


def test_a_fault_is_not_hidden_by_keeping_layers_in_bf16():
    report, config = World(faulty=("tensorwise",)).tune()
    assert config.recipes == ("blockwise",)
    assert any(each.message == "tensorwise was left out: a wrong GEMM" for each in report.findings)
    assert World(faulty=("tensorwise", "blockwise")).tune()[0].verdict == "inconclusive"


@pytest.mark.parametrize("design", ["whole", "forks"])
@pytest.mark.parametrize("first_seed", [2_000_001, 2_001_000], ids=["in the search", "in the confirmation"])
@pytest.mark.parametrize("harms", [{}, {"blocks.4.down": 5.0}])
def test_nor_is_a_fault_that_the_first_seed_does_not_show(design, first_seed, harms):
    report, _ = World(faulty_seeds=range(first_seed, 3_000_000), harms=harms).tune(f"parity.design={design}")
    assert (report.verdict, report.extra["settings"]) == ("inconclusive", [])
    assert "no recipe ran correctly" in report.reason
    assert any(each.subject == "tensorwise" and each.message.endswith("a wrong gradient") for each in report.findings)


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise", "rowwise", "blockwise", "mxfp8", "rowwise_with_gw_hp"])
@pytest.mark.parametrize("own", [[], ["flavour=fnuz", "++recipe.rowwise.fprop_input.format=e5m2"]])
def test_a_recipe_with_a_gemm_in_bf16_is_given_so_that_the_gate_takes_it(recipe, own, tmp_path):
    choice, config = Choice(recipe, gemms=("wgrad",)), load_config(own)
    (file := tmp_path / "lines.yaml").write_text(_as_yaml(choice.values(config)))
    for given in (load_config([*own, *choice.overrides(config)]), load_config(own, file)):
        (name,) = given.recipes
        assert replace(given.recipe[name], name=recipe) == choice.applied_to(config).recipe[recipe]
        assert _departures(given.recipe[name]) == []


def test_another_trainer_keeps_the_recipes_name_and_hears_what_the_gate_needs(tmp_path):
    command = "[train, '{seed}', '{steps}', '{precision}', '{bf16_gemms}']"
    (file := tmp_path / "own.yaml").write_text(f"engine: {{kind: command, command: {command}}}")
    report = advise(Search(Trials(load_config(SETTINGS, file), World(wgrad_harm=0.8).work, 100)))
    assert report.verdict == "pass", report.reason
    name = report.extra["values"]["recipes"][0]
    assert report.extra["settings"] == [f"recipes=[{name}]", f"recipe.{name}.wgrad=bf16"]
    assert any("allow_altered_recipes" in each.message for each in report.findings)


def test_the_settings_that_the_search_was_given_are_part_of_its_advice(capsys):
    given = ("layers.exclude=[blocks.2.up]", "recipes=[tensorwise,rowwise]")
    report, _ = World(harms={"blocks.2.up": 2}).tune(*given)
    print_advice(report, Arguments(overrides=given))
    assert "put those in too: 'layers.exclude=[blocks.2.up]'\n" in capsys.readouterr().out


def test_a_choice_that_fails_on_new_seeds_is_not_given():
    report, _ = World(unlucky_seeds=range(2_001_000, 3_000_000)).tune()
    assert (report.verdict != "pass", report.extra["settings"]) == (True, [])


@pytest.mark.parametrize("budget", [1, 2, 7, 20, 40])
def test_the_search_stays_within_its_budget(budget):
    report, _ = (world := World(harms=dict.fromkeys(LAYERS, 0.05))).tune(budget=budget)
    searched = sum(steps for _, steps, seed in world.trained if seed < 2_001_000) / STEPS
    assert searched == report.extra["spent"] <= budget
    assert report.verdict in ("pass", "inconclusive")
    assert any("--budget" in each.message for each in report.findings)


def test_a_baseline_that_does_not_learn_ends_the_search():
    with pytest.raises(CannotJudge, match=r"raise train\.steps"):
        World().tune("parity.least_progress=90")


def test_any_layers_name_comes_back_from_the_settings_as_itself():
    names = {"a[0].b", 'it\'s, "so"', "größe=1", "x*"}
    config = load_config(Choice("rowwise", frozenset(names), ("wgrad",), 1).overrides(load_config()))
    assert {
        name for name in (*names, "xy", "a0.b") if any(fnmatchcase(name, each) for each in config.layers.exclude)
    } == names
    assert (config.recipe[config.recipes[0]].wgrad, config.layers.first_blocks_in_bf16) == ("bf16", 1)


def test_halving_finds_exactly_the_layers_that_are_needed():
    random = np.random.default_rng(0)
    for _ in range(200):
        needed = set(random.choice(LAYERS, random.integers(1, 6)))
        found = _fewest(Choice("r", frozenset(LAYERS)), LAYERS, lambda each, needed=needed: needed <= each.layers)
        assert found.layers == needed
