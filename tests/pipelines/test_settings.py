import pytest

from fp8gate.kernels.recipes import NAMED
from fp8gate.pipelines.cli import main
from fp8gate.pipelines.settings import load_config, load_policy, options
from fp8gate.validation.errors import CannotJudge


def test_the_yaml_recipes_are_the_librarys():
    assert load_config().recipe == NAMED


def test_the_flavour_reaches_every_recipe():
    assert {recipe.format("input") for recipe in load_config(["flavour=fnuz"]).recipe.values()} == {"e4m3fnuz"}


@pytest.mark.parametrize("profile", options("profile"))
def test_each_profile_is_big_enough_for_its_own_policy(profile):
    config, policy = load_config([f"profile={profile}"]), load_policy(profile, None, default="release")
    model = config.model
    assert model.layers * (4 * model.width**2 + 3 * model.width * model.ffn_width) >= policy.least_parameters
    assert config.parity.margin == policy.largest_margin
    assert config.train.steps >= policy.least_steps
    assert config.stability.long_steps >= policy.least_long_steps
    assert config.parity.looks[0] == policy.least_pairs


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_wins_over_the_file_and_the_file_over_the_profile(tmp_path, encoding):
    file = tmp_path / "own.yaml"
    file.write_text("profile: commit\ntrain:\n  steps: 700\n  learning_rate: 1e-4\n", encoding, newline="\r\n")
    config = load_config(["train.steps=800", "model=tiny"], file)
    assert (config.train.steps, config.train.learning_rate, config.parity.margin) == (800, 1e-4, 0.5)
    assert config.model == load_config().model


def test_a_file_can_define_a_recipe(tmp_path):
    file = tmp_path / "own.yaml"
    file.write_text("recipes: [deepgemm]\nrecipe:\n  deepgemm: {block_rows: 1, block_k: 128, amax_floor: 1e-4}\n")
    assert load_config([], file).recipe["deepgemm"].block("input") == (1, 128)


@pytest.mark.parametrize(
    ("overrides", "looks", "seeds"),
    [
        ([], (3, 5, 8), tuple(range(8))),
        (["parity.seeds=[7,8,9,4]"], (3, 4), (7, 8, 9, 4)),
        (["parity.seeds=[7,8,9,4]", "parity.looks=[2,3]"], (2, 3), (7, 8, 9)),
    ],
)
def test_looks_and_seeds_fit_each_other(overrides, looks, seeds):
    parity = load_config(overrides).parity
    assert (parity.planned_looks, parity.planned_seeds) == (looks, seeds)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=5", "did you mean train.steps"),
        ("+train.speed=5", "unknown key 'train.speed'"),
        ("recipes=[fp4]", "unknown recipe 'fp4'"),
        ("recipes=blockwise", "must be a list"),
        ("recipes=[]", "at least one"),
        ("recipes=[blockwise", "cannot read the override"),
        ("profile=nightmare", "choose from commit"),
        ("backend=cutlass", "unknown backend"),
        ("stages=[speed]", "'throughput'"),
        ("flavour=sour", "flavour"),
        ("train.steps=-1", "steps must be between"),
        ("train.steps=1000000000000", "steps must be between"),
        ("train.steps=true", "train.steps must be"),
        ("train.steps=1,2", "train.steps"),
        ("parity.margin=nan", "margin must be between"),
        ("parity.margin=0", "margin must be between"),
        ("parity.seeds=[1,1,2]", "none twice"),
        ("parity.looks=[5,3]", "must rise"),
        ("engine.ranks=2", "ranks must be 1"),
        ("data=text", "needs data.path"),
        ("data.path=notes.txt", "add data=text"),
        ("recipe.blockwise.block_k=100", "power of two"),
        ("~train.steps", "train.steps is not set"),
        ("~flavour", "flavour is not set"),
        ("steps", "expected KEY=VALUE"),
        ("--config=absent.yaml", "No such file"),
        ("--repo=absent", "not a folder"),
        ("--frobnicate", "unrecognized"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2_before_any_work(override, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FP8GATE_HOME", raising=False)
    assert main(["run", override]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "text", ["- a\n- b\n", "train: [", "train: 3\n", "trian: {steps: 3}\n", "a: 1\na: 2\n", "3\n", "profile: ${x}\n"]
)
def test_a_bad_file_is_refused(tmp_path, text):
    (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(CannotJudge):
        load_config([], tmp_path / "own.yaml")
