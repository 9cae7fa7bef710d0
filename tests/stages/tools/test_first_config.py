"""What `init` writes, for the ways in which trainers take their options. Nothing is trained here."""

from pathlib import Path

import pytest

from fp8gate.pipelines import launch
from fp8gate.pipelines.cli import main
from fp8gate.pipelines.settings import load_config
from fp8gate.validation.findings import Finding, Report, Status

EXAMPLES = Path(__file__).parents[3] / "examples"
LOOP = "\nfor step in range(9):\n    loss.backward()\n"
USUAL = "p.add_argument('--seed')\np.add_argument('-n', '--max-steps')\n"
MODELS = """
class Block(nn.Module):
    pass
class Net(torch.nn.Module):
    def __init__(self, width, depth=2):
        self.block = Block()
"""


@pytest.fixture
def init(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "launch", lambda *_: Report([Finding("s", "c", "r", Status.PASS, "tried")]))

    def init(*arguments, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
        return main(["init", *arguments]), capsys.readouterr().err

    return init


def written():
    return load_config([], Path("fp8gate.yaml"))


@pytest.mark.parametrize(
    ("options", "flags", "recipes"),
    [
        ("p.add_argument('--precision', choices=['bf16', 'rowwise', 'fp16'])", {}, ("rowwise",)),
        ("p.add_argument('--fp8', action='store_true')", {"tensorwise": ("--fp8",)}, ("tensorwise",)),
        (
            "p.add_argument('--precision', choices=['bfloat16', 'fp8'])",
            {"tensorwise": ("--precision=fp8",), "bf16": ("--precision=bfloat16",)},
            ("tensorwise",),
        ),
        (
            "click.option('--float8', is_flag=True)\np.add_argument('--fp8-recipe', choices=['rowwise', 'x'])",
            {"rowwise": ("--float8", "--fp8-recipe=rowwise")},
            ("rowwise",),
        ),
    ],
)
def test_a_trainers_own_options_take_the_placeholders(init, options, flags, recipes):
    assert init(train=USUAL + options + LOOP, sample="print(", model=MODELS) == (0, "")
    config, precision = written(), "{flags}" if flags else "--precision={precision}"
    assert config.engine.command == ("{python}", "train.py", precision, "--seed={seed}", "--max-steps={steps}")
    assert (config.engine.flags, config.recipes) == (flags, recipes)


def test_a_trainer_that_lacks_options_is_told_which_and_its_file_is_kept(init):
    script = "max_iters = 9\neval_interval = 3\nout_dir = 'out'\nexec(open('configurator.py').read())" + LOOP
    code, error = init("--command", "python train.py 'a b.py'", train=script)
    assert (code, "--seed, which sets" in error, "--precision, which takes" in error) == (2, True, True)
    own = ("a b.py", "--max_iters={steps}", "--out_dir={output}", "--eval_interval={steps}")
    assert written().engine.command[2:6] == own


def test_the_outermost_module_is_the_model_and_its_arguments_are_asked_for(init):
    assert "replace the ??? of model.width" in init(net=MODELS)[1]
    Path("fp8gate.yaml").unlink()
    assert init("model.width=64", "data=text", "data.path=a b.txt", "profile=commit")[0] == 0
    config = written()
    assert (config.model.call, config.data.path) == ({"_target_": "net.Net", "width": 64}, "a b.txt")
    assert config.profile == "commit"


def test_the_commented_lines_are_settings_too(init):
    init("--model", "pkg/nets.py:build")
    text = Path("fp8gate.yaml").read_text()
    lines = [
        line for line in text.splitlines() if line.startswith(("# profile", "# data", "# layers", "# parity", "#  "))
    ]
    for line in lines:
        text = text.replace(f"\n{line}\n", f"\n{line[2:]}\n")
    Path("fp8gate.yaml").write_text(text)
    assert (written().data.kind, written().layers) == ("text", load_config().layers)
    assert written().model.call == {"_target_": "pkg.nets.build"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "found no model or training script"),
        (("--command", ""), "must be a command line"),
        (("--command", "train 'x"), "must be a command line"),
        (("python", "train.py", "--model=a.b"), "--command 'LINE'"),
        (("--model", "a.b", "train.step=3"), "did you mean train.steps"),
        (("--model", "a.b", "recipes=[x"), "cannot read the settings"),
    ],
)
def test_bad_input_writes_nothing(init, arguments, message):
    code, error = init(*arguments)
    assert (code, message in error, Path("fp8gate.yaml").exists()) == (2, True, False), error


def test_a_file_that_exists_is_tried_and_never_overwritten(init):
    Path("fp8gate.yaml").write_text("# mine")
    assert (init("--model", "a.b")[0], init()[0], Path("fp8gate.yaml").read_text()) == (2, 0, "# mine")


def test_the_example_trainer_is_found(init):
    assert init(**{file.stem: file.read_text() for file in (EXAMPLES / "plain_trainer").glob("*.py")})[0] == 0
    assert written().engine.placeholders == {"python", "precision", "seed", "steps", "exclude"}
