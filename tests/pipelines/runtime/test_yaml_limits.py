import pytest

from fp8gate.pipelines.settings import read_yaml
from fp8gate.validation.errors import CannotJudge


def nested(first, level):
    return f"k0: &k0 {first}\n" + "".join(f"k{n}: &k{n} {level.replace('@', f'*k{n - 1}')}\n" for n in range(1, 40))


@pytest.mark.parametrize(
    "text",
    [nested("[1]", "[@, @]"), nested("{a: 1}", "{a: @, b: @}"), nested("{a: 1}", "{<<: [@, @]}"), "a: &a [*a]"],
    ids=["lists", "mappings", "merges", "itself"],
)
def test_aliases_that_multiply_are_refused_unexpanded(tmp_path, text):
    (tmp_path / "file.yaml").write_text(text)
    with pytest.raises(CannotJudge, match="nest fewer aliases"):
        read_yaml(tmp_path / "file.yaml")


def test_ordinary_aliases_and_an_empty_file_are_read(tmp_path):
    for text, settings in [("a: &a {x: 1}\nb: {<<: *a, y: 2}", {"a": {"x": 1}, "b": {"x": 1, "y": 2}}), ("", {})]:
        (tmp_path / "file.yaml").write_text(text)
        assert read_yaml(tmp_path / "file.yaml") == settings
