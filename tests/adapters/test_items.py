import pytest

from spits import UsageError
from spits.adapters.commands.items import read_items
from spits.adapters.commands.template import CommandTemplate


def test_byte_order_marks_of_concatenated_lists_are_removed(tmp_path):
    (path := tmp_path / "list").write_bytes("a\r\n".encode("utf-8-sig") * 2)
    assert read_items(str(path), is_null_separated=False) == ["a", "a"]


def test_trailing_whitespace_is_kept_with_a_warning(tmp_path, caplog):
    (path := tmp_path / "list").write_text("a\nb \nc\t\n")
    assert read_items(str(path), is_null_separated=False) == ["a", "b ", "c\t"]
    (warning,) = caplog.messages
    assert "trailing whitespace, such as 'b '" in warning


@pytest.mark.parametrize(
    "shell",
    [
        "sh -c",
        "sh -c --",
        "bash -Eeuc",
        "bash -c -e",
        "bash -c -o pipefail",
        "bash -eo pipefail -c",
        "nice fish --command",
    ],
)
def test_unsafe_item_in_shell_script_is_rejected_for_every_option_syntax(shell):
    with pytest.raises(UsageError, match="inside a shell's script"):
        CommandTemplate([*shell.split(), "echo {}"]).fill_placeholders({"": "a; b"})
    template = CommandTemplate([*shell.split(), 'echo "$1"', "sh", "{}"])
    assert template.fill_placeholders({"": "a; b"})[-1] == "a; b"
