import pytest

from spits.errors import UsageError
from spits.formats import upgrade_document

UPGRADES = [
    lambda document: {"timeout_seconds": document["timeout"]},
    lambda document: {"timeout_ms": 1000 * document["timeout_seconds"]},
]


@pytest.mark.parametrize(
    "document",
    [
        {"format": 1, "timeout": 2},
        {"format": 2, "timeout_seconds": 2},
        {"format": 3, "timeout_ms": 2000},
    ],
)
def test_upgrades_apply_in_order_from_the_stored_format(document):
    assert upgrade_document(document, UPGRADES, "a.json") == {"format": 3, "timeout_ms": 2000}


def test_newer_format_is_rejected():
    with pytest.raises(UsageError, match=r"a\.json has format 4, .* format 3; install a newer"):
        upgrade_document({"format": 4}, UPGRADES, "a.json")


@pytest.mark.parametrize("version", [0, -1, "1", 1.0, True, None, [1]])
def test_invalid_format_number_is_reported_as_corruption(version):
    with pytest.raises(UsageError, match=r"a\.json is damaged: .* must be a positive integer"):
        upgrade_document({"format": version, "timeout": 2}, UPGRADES, "a.json")


@pytest.mark.parametrize("document", [{}, [], ["format"], "format", None])
def test_missing_format_number_is_reported_as_corruption(document):
    with pytest.raises(UsageError, match=r'a\.json is damaged: the key "format" is missing'):
        upgrade_document(document, UPGRADES, "a.json")


def test_document_that_an_upgrade_cannot_convert_is_reported_as_corruption():
    with pytest.raises(UsageError, match=r"a\.json is damaged: .* format 1 .*'timeout'"):
        upgrade_document({"format": 1}, UPGRADES, "a.json")
