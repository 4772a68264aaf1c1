"""Every entry of the migration table names something that exists."""

import dataclasses
import inspect
import pkgutil
from importlib.util import find_spec

from spits.legacy_names import MOVED_NAMES, RENAMED_ATTRIBUTES


def is_importable(name):
    """Return False for the NCRS app on a Python that segyio has no build for."""
    return not name.startswith("spits_apps.ncrs.") or find_spec("segyio") is not None


def test_moved_names_resolve():
    assert MOVED_NAMES
    for old_name, new_name in MOVED_NAMES.items():
        if is_importable(new_name):
            assert callable(pkgutil.resolve_name(new_name)), old_name
        assert new_name not in MOVED_NAMES


def test_renamed_attributes_are_used_by_their_classes():
    for class_name, new_names in RENAMED_ATTRIBUTES.items():
        if not is_importable(class_name):
            continue
        cls = pkgutil.resolve_name(class_name)
        assert f"{cls.__module__}:{cls.__qualname__}" == class_name
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        source = inspect.getsource(cls) + " ".join(field.name for field in fields)
        assert [name for name in new_names.values() if name not in source] == []
        assert not set(new_names) & set(new_names.values())
