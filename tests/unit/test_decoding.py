import random
from dataclasses import dataclass

import pytest

from spits.decoding import add_file_location, read_toml
from spits.errors import InvalidSettingError, UsageError


@dataclass
class PartSettings:
    size: int
    tags: tuple[str, ...] = ()

    def __post_init__(self):
        if self.size < 0:
            raise InvalidSettingError("size must not be negative.", "size")


@dataclass
class RootSettings:
    name: str = ""
    part: tuple[PartSettings, ...] = ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# name = 1\n\nname = 1", "line 3: name must be text"),
        ("\ufeffname = 'a'\r\nnmae = 1\r\n", 'line 2: unknown key "nmae". Did you mean "name"'),
        ("[[part]]\nsize = 1\n[[part]]\ntags = []\nsize = -1", "line 5: size must not be"),
        ("[[part]]\nsize = 1\n\n[[part]]\n", r'line 4: the key "size" is missing in part\[1\]'),
        ("part = [\n{size = 1},\n{size = 'a'}, # ]\n]", r"line 3: part\[1\].size must be"),
        ("part = [{size = 1, tags = [\n'a',\n2,\n]}]", r"line 3: part\[0\].tags\[1\] must be"),
        ('name = """\n[[part]]\nsize = 1\n"""\n[[part]]\nsize = -1', "line 6: size"),
        ("[part]\nsize = 1", r"line 1: .* Write \[\[part\]\]"),
        ("[[part]]\nsize = 1\nname = 'a'", "line 3: .* Put name at the top"),
    ],
)
def test_invalid_key_error_includes_line_number(tmp_path, text, message):
    path = tmp_path / "a.toml"
    path.write_bytes(text.encode())
    with pytest.raises(UsageError, match=f"a.toml, {message}"):
        read_toml(RootSettings, path)


@pytest.mark.parametrize("seed", range(10))
def test_key_line_is_located_among_comments_and_multiline_values(tmp_path, seed):
    rng, lines, line_numbers = random.Random(seed), [], {}
    values = (["1"], ["[", "1,", "]"], ["[[", "1]]"], ['"""', "k0 = 1", '"""'], ["{a = [", "]}"])
    for table_index in range(4):
        lines += ["[[t]]", *["# [[t]]"] * rng.randrange(2)]
        for name in map("k{}".format, range(rng.randrange(1, 4))):
            first_line, *other_lines = rng.choice(values)
            line_numbers["t", table_index, name] = len(lines) + 1
            lines += [f"{name} = {first_line}", *other_lines, *[""] * rng.randrange(2)]
    path = tmp_path / "a.toml"
    path.write_text("\n".join(lines))
    for key, line_number in line_numbers.items():
        with pytest.raises(UsageError, match=f"line {line_number}: no"), add_file_location(path):
            raise InvalidSettingError("no", *key)


def test_error_for_key_absent_from_file_has_no_line_number(tmp_path):
    path = tmp_path / "a.toml"
    path.write_text("name = 'a'")
    with pytest.raises(UsageError, match=r"a\.toml: no"), add_file_location(path):
        raise InvalidSettingError("no", "part", 0)
