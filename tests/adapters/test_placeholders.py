import re
import shlex

import pytest

from spits import UsageError
from spits.adapters.commands.placeholders import get_item_value
from spits.adapters.commands.template import CommandTemplate

VALUES = {"": "ITEM", "in": "IN", "out": "OUT", "stem": "STEM", ".": "DOT", "#": "7"}


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ("a.txt", ["a", "a.txt", ".", "a"]),
        ("a.b/c.tar.gz", ["a.b/c.tar", "c.tar.gz", "a.b", "c.tar"]),
        ("a.b/c", ["a.b/c", "c", "a.b", "c"]),
        ("dir/.rc", ["dir/", ".rc", "dir", ""]),
        ("a//b//", ["a//b//", "", "a", ""]),
        ("a.b/", ["a.b/", "", ".", ""]),
        ("/a.", ["/a", "a.", "/", "a"]),
        ("//", ["//", "", "/", ""]),
        ("..", [".", "..", ".", "."]),
        ("0.5", ["0", "0.5", ".", "0"]),
        ("s3://b/k.x", ["s3://b/k", "k.x", "s3://b", "k"]),
    ],
)
def test_path_placeholders_match_gnu_parallel(item, expected):
    assert [get_item_value(name, item) for name in (".", "/", "//", "/.")] == expected


@pytest.mark.parametrize("name", [".", "/", "//", "/."])
def test_path_placeholders_are_checked_in_shell_scripts(name):
    with pytest.raises(UsageError, match="inside a shell's script"):
        CommandTemplate(["sh", "-c", f"echo {{{name}}}"]).fill_placeholders({name: "a; b"})


@pytest.mark.parametrize(
    "command",
    ["python3 -uc", "nice perl -lne", "node --eval", "awk -F : -v a=1", "jq --arg a b -r"],
)
def test_quotes_in_an_item_are_rejected_in_inline_scripts(command):
    template = CommandTemplate([*command.split(), 'print("{}")'])
    assert template.fill_placeholders({"": "a b"})[-1] == 'print("a b")'
    with pytest.raises(UsageError, match="inside an inline script"):
        template.fill_placeholders({"": r"a\tb"})
    template = CommandTemplate([*command.split(), "print", "{}"])
    assert template.fill_placeholders({"": r"a\tb"})[-1] == r"a\tb"


@pytest.mark.parametrize(
    ("command", "unknown", "suggestion"),
    [
        ("cp {} {1}", "{1}", "{}"),
        ("cp {} {1/.}", "{1/.}", "{/.}"),
        ("cp {} {%}", "{%}", "{#}"),
        ("cp {} {name}", "{name}", "{/}"),
        ("cp {} {..}", "{..}", "{.}"),
        ("cp {} {OUT}", "{OUT}", "{out}"),
        ("cp {} {1}.bak", "{1}", "{}"),
        ("cp {} copy_{1}.txt", "{1}", "{}"),
        ("cp {} 'my out/{steam}.txt'", "{steam}", "{stem}"),
        ("cp {} {out}/{steam}", "{steam}", "{stem}"),
        ("dd if={} of={1}", "{1}", "{}"),
        ("cp {} '{= s/a/b/ =}'", "{= s/a/b/ =}", "{}"),
        ("jq -r . {inn} {}", "{inn}", "{in}"),
        ("awk -f program {inn} {}", "{inn}", "{in}"),
        ("sh -c 'sort {} | grep a >{steam}.txt'", "{steam}", "{stem}"),
    ],
)
def test_unknown_placeholder_is_rejected_and_the_suggested_escape_works(
    command, unknown, suggestion
):
    with pytest.raises(UsageError) as raised:
        CommandTemplate(shlex.split(command))
    message = str(raised.value)
    assert f"placeholder {unknown} " in message
    assert f"Did you mean {suggestion}?" in message
    escape = re.search(r"write (\{.*\})\.$", message)[1]
    template = CommandTemplate(shlex.split(command.replace(unknown, escape)))
    words = template.fill_placeholders(VALUES)
    assert words == shlex.split(command.replace("{}", "ITEM").replace("{out}", "OUT"))


@pytest.mark.parametrize(
    "command",
    [
        "awk {print}",
        "awk '{print $1}'",
        "busybox awk -F , NR==1{next}{n}",
        "ssh host 'awk {print} f'",
        "jq -c {name}",
        "jq --arg a b '{id, name: .a}'",
        "sed -n -e {p} -e /a/{d}",
        "grep -E a{2}.txt",
        "match a{2} [0-9]{3} x{1,2} ^.{80}$",
        """curl -d '{"a": {"b": 1}}' -w %{http_code}""",
        "sh -c 'echo ${HOME} ${#} ${out} ${1}.bak ${x//} {a,b} {1..3}' sh",
        """bash -c 'exec {fd}>lock; jq {name} "$1" | sed {p}' bash""",
        "git show HEAD@{1} HEAD^{tree}",
        "docker inspect -f {{.}} -f {{.Id}} -f {{end}}",
        """python -c 'x = 1; print(f"{x}")'""",
        "echo 'Hello {name} and all'",
    ],
)
def test_braces_of_other_languages_stay_text(command):
    words = shlex.split(command)
    assert CommandTemplate(words).fill_placeholders(VALUES) == [*words, "ITEM"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("find {} -exec wc {} + -name {}", "find ITEM -exec wc {} + -name ITEM"),
        ("find . -execdir cmp {} {in} ;", "find . -execdir cmp {} IN ;"),
        ("find . -exec echo {} ;", "find . -exec echo ITEM ;"),
        ("echo {literal:} {literal:.}{.}", "echo {} {.}DOT"),
        ("echo {literal:out}", "echo {out} ITEM"),
    ],
)
def test_literal_and_substituted_braces_in_one_command(command, expected):
    assert CommandTemplate(command.split()).fill_placeholders(VALUES) == expected.split()


def test_delivered_path_is_not_parsed_for_placeholders():
    template = CommandTemplate(["./run", "{}"]).replace_words({"./run": "/{.}/{name}/run"})
    assert template.fill_placeholders(VALUES) == ["/{.}/{name}/run", "ITEM"]
