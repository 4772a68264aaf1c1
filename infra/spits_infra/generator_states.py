"""The client's global random generators, from which `tasks()` draws in a local run too."""

import pickle
import random
import sys

from spits.bundling.random_streams import get_global_generators

GENERATOR_STATES_NAME = "generators.pickle"


def dump_generator_states() -> bytes:
    states = {}
    for module_name, generator in get_global_generators().items():
        state = generator.getstate() if module_name == "random" else generator.get_state(False)
        states[module_name] = pickle.dumps(state)  # separately, as the head may lack NumPy
    return pickle.dumps(states)


def restore_generator_states(content: bytes) -> None:
    """Restore the generators of the libraries that this process has imported."""
    for module_name, state in pickle.loads(content).items():
        if module_name == "random":
            random.setstate(pickle.loads(state))
        elif "numpy" in sys.modules:
            sys.modules["numpy"].random.set_state(pickle.loads(state))
