"""Restores a sample's project directory into the current directory.

A run records absolute paths below the directory in which it started. The restored copy names the
current directory instead, so a test reads and writes nothing outside its own. This module uses no
SPITS code, since it must keep reading the formats of earlier releases.
"""

import io
import json
import pickle
import pickletools
import shutil
from pathlib import Path

import msgspec

RELEASE_DIRECTORIES = sorted(Path(__file__).parent.glob("[0-9]*"))


def list_samples(pattern):
    """Return the directories that match the glob `pattern`, in every release."""
    samples = [path for release in RELEASE_DIRECTORIES for path in sorted(release.glob(pattern))]
    assert samples, f"No sample matches {pattern!r}."
    return samples


def get_sample_id(sample):
    return sample.relative_to(Path(__file__).parent).as_posix()


def restore_sample(sample):
    """Copy `sample` to the current directory, and relocate its run directory, "run"."""
    shutil.copytree(sample, ".", dirs_exist_ok=True)
    for path in Path().glob("*.py.txt"):
        path.rename(path.with_suffix(""))
    old_root = json.loads(Path("run/run.json").read_text())["cwd"]
    new_root = str(Path.cwd())
    for path in Path("run").glob("*.json"):
        document = _relocate_value(json.loads(path.read_text()), old_root, new_root)
        path.write_text(json.dumps(document))
    bundle_path = Path("run/job.msgpack")
    bundle = _relocate_value(msgspec.msgpack.decode(bundle_path.read_bytes()), old_root, new_root)
    bundle["pickled"] = _relocate_pickles(bundle["pickled"], old_root, new_root)
    bundle_path.write_bytes(msgspec.msgpack.encode(bundle))


def _relocate_value(value, old_root, new_root):
    match value:
        case str():
            return value.replace(old_root, new_root)
        case list():
            return [_relocate_value(item, old_root, new_root) for item in value]
        case dict():
            return {key: _relocate_value(item, old_root, new_root) for key, item in value.items()}
    return value


def _relocate_pickles(pickles, old_root, new_root):
    """Rewrite the strings of concatenated pickles without loading them.

    FRAME opcodes are optional and hold byte counts, so they are dropped.
    """
    stream = io.BytesIO(pickles)
    output = bytearray()
    while stream.tell() < len(pickles):
        for opcode, argument, offset in pickletools.genops(stream):
            if opcode.name in ("SHORT_BINUNICODE", "BINUNICODE") and old_root in argument:
                text = argument.replace(old_root, new_root).encode()
                output += pickle.BINUNICODE + len(text).to_bytes(4, "little") + text
            elif opcode.name != "FRAME":
                output += pickles[offset : stream.tell()]
    return bytes(output)
