"""A separate stream of random numbers for each task, from each generator that the code captured.

Every slot starts with the same copy of such a generator, so tasks would repeat each other's draws.
Before each task, the generator is therefore seeded from its original state and the task's index.
"""

import gc
import hashlib
import importlib
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any

_NUMPY_GLOBAL_MODULE = "numpy.random.mtrand"
_CONSTRUCTORS = frozenset({"Generator", "PCG64", "Philox", "Random", "RandomState", "default_rng"})
_MAX_MARKED_GENERATORS = 1024
_UNUSED_BITS = 2**31 - 1
_MAX_SEARCH_DEPTH, _MAX_SEARCHED_OBJECTS = 5, 20_000
_UNSEARCHED_TYPES = (type, types.ModuleType, types.FunctionType, types.FrameType, str, int, float)


def is_generator_type(cls: type) -> bool:
    """Return True for the types that hold a generator's state. NumPy's `Generator` wraps one."""
    names = {(base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__}
    stateful = {
        ("random", "Random"),
        ("numpy", "BitGenerator"),
        ("numpy", "RandomState"),
        ("numpy", "SeedSequence"),
    }
    return bool(names & stateful) and ("random", "SystemRandom") not in names


def is_seed_sequence(generator: Any) -> bool:
    return hasattr(generator, "n_children_spawned")


def get_global_generators() -> dict[str, Any]:
    """Return the generators behind `random.random` and `numpy.random.rand`, if they are loaded."""
    locations = (("random", "_inst"), (_NUMPY_GLOBAL_MODULE, "_rand"))
    generators = {name: getattr(sys.modules.get(name), key, None) for name, key in locations}
    return {name: generator for name, generator in generators.items() if generator is not None}


def is_explicitly_seeded(generator: Any) -> bool:
    """Return True if `numpy.random.seed` was called. The `random` module keeps no such sign."""
    bit_generator = getattr(generator, "_bit_generator", None)
    return bit_generator is not None and bit_generator.seed_seq is None


def hash_state(generator: Any) -> bytes:
    return hashlib.sha256(repr(_to_plain_values(_get_state(generator))).encode()).digest()[:16]


def describe_generator(generator: Any) -> Any:
    """Return what determines its draws, for a fingerprint. A global one is each process's own."""
    if any(generator is candidate for candidate in get_global_generators().values()):
        return None
    if is_seed_sequence(generator):
        return generator.pool.tolist()
    state = _get_state(generator)
    if isinstance(state, tuple):
        return state[1][1:] if len(state) == 3 and isinstance(state[1], tuple) else state
    if state["bit_generator"] == "MT19937":
        return state["state"]["key"][1:].tolist(), state["state"]["pos"]
    return _to_plain_values(state["state"])


def mark_used(generator: Any) -> None:
    """Change the state of `generator`, so that the next run derives other streams from it.

    A second loop over a generator gets new draws, and so must a second run. The count goes into
    bits that no draw depends on, so the caller's own draws stay the same, and seeding resets it.
    """
    if is_seed_sequence(generator):
        generator.spawn(1)  # it has no unused bits
        return
    state = _get_state(generator)
    if isinstance(state, tuple):
        if len(state) == 3 and isinstance(state[1], tuple):
            words = (_increment_unused_bits(state[1][0]), *state[1][1:])
            generator.setstate((state[0], words, state[2]))
        return
    if state["bit_generator"] == "MT19937":
        state["state"]["key"][0] = _increment_unused_bits(int(state["state"]["key"][0]))
    elif state.get("has_uint32") == 0:
        state["uinteger"] = _increment_unused_bits(state["uinteger"])
    else:
        getattr(generator, "_bit_generator", generator).random_raw()
        return
    if hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.state = state


def find_generators(roots: Iterable[Any]) -> list[Any]:
    """Return the generators among `roots` and, up to a bounded depth, the objects in them."""
    if not get_global_generators():  # neither library is loaded
        return []
    generators, visited_ids = [], set[int]()
    is_generator: dict[type, bool] = {}
    level = list(roots)
    for _ in range(_MAX_SEARCH_DEPTH):
        next_level = []
        for value in level[:_MAX_SEARCHED_OBJECTS]:
            if isinstance(value, _UNSEARCHED_TYPES) or id(value) in visited_ids:
                continue
            visited_ids.add(id(value))
            if type(value) not in is_generator:
                is_generator[type(value)] = is_generator_type(type(value))
            if is_generator[type(value)]:
                generators.append(value)
            else:
                next_level += gc.get_referents(value)[: _MAX_SEARCHED_OBJECTS // 20]
        level = next_level
    return generators


def call_generator_factories(values: Iterable[Any]) -> bool:
    """Call the functions among `values` that do nothing but create one generator and keep it.

    Otherwise the first task of each slot would create it, and all those would draw the same.
    Returns True if there were any.
    """
    has_called = False
    for value in list(values):
        is_cached = type(value).__name__ == "_lru_cache_wrapper"
        function = value.__wrapped__ if is_cached else value
        if type(function) is not types.FunctionType:
            continue
        code = function.__code__
        if code.co_argcount + code.co_kwonlyargcount or _CONSTRUCTORS.isdisjoint(code.co_names):
            continue
        other_names = set(code.co_names) - _CONSTRUCTORS - {"np", "numpy", "random"}
        other_types = {type(function.__globals__.get(name, len)) for name in other_names}
        if (is_cached or types.NoneType in other_types) and other_types <= {int, types.NoneType}:
            value()
            has_called = True
    return has_called


class GeneratorKeys:
    """The sender's side: marks each captured generator once for a run."""

    def __init__(self) -> None:
        self.is_enabled = False
        self._marked: dict[int, Any] = {}
        self._global_keys: dict[str, bytes] = {}

    def mark_once(self, generator: Any) -> None:
        if self.is_enabled and id(generator) not in self._marked:
            mark_used(generator)
            self._marked[id(generator)] = generator
            if len(self._marked) > _MAX_MARKED_GENERATORS:  # an Executor may see one in each call
                del self._marked[next(iter(self._marked))]

    def get_global_keys(
        self, uses_random: bool = False, captured: Collection[Any] = ()
    ) -> dict[str, bytes]:
        """Return, by module name, the keys of the global generators that tasks may draw from.

        Seeding costs microseconds per task, so that of `random` is included only if `uses_random`.
        An unseeded NumPy generator needs none: each slot seeds its own from the operating system.
        """
        keys = {}
        for name, generator in get_global_generators().items() if self.is_enabled else ():
            is_used = name == "random" and uses_random
            if is_used or is_explicitly_seeded(generator) or id(generator) in map(id, captured):
                if name not in self._global_keys:
                    self.mark_once(generator)
                    self._global_keys[name] = hash_state(generator)
                keys[name] = self._global_keys[name]
        return keys


class RandomStreams:
    """The generators of one slot, each with the key from which its streams are derived."""

    def __init__(self) -> None:
        self.is_enabled = False
        """True in a slot. In the other roles, generators keep their state."""
        self.seeds_globals = True
        """False for threads of the caller's own process, which draw from its one stream."""
        self.generators: dict[int, tuple[Any, bytes]] = {}
        """By `id`. The task loop reads this directly, to skip `start_task` while it is empty."""
        self.task_index = -1
        """Of the running task, for a generator that is unpickled with it. Before any, -1."""
        self._keyed_modules: set[str] = set()

    def add_generators(self, generators: Iterable[Any]) -> None:
        """Register each generator with its present state, unless it is registered."""
        # All keys first: a RandomState and its bit generator share the state that seeding changes.
        new_generators = [g for g in generators if self.is_enabled and id(g) not in self.generators]
        for generator, key in [(new, hash_state(new)) for new in new_generators]:
            self._register_generator(generator, key)

    def set_global_keys(self, keys: dict[str, bytes]) -> None:
        """Derive the streams of the global generators, by module name, from the caller's state."""
        for module_name, key in keys.items():
            is_needed = module_name == "random" or "numpy" in sys.modules
            if self.is_enabled and is_needed and module_name not in self._keyed_modules:
                self._keyed_modules.add(module_name)
                importlib.import_module(module_name)
                self._register_generator(get_global_generators()[module_name], key)

    def read_global_states(self) -> dict[str, bytes]:
        if not self.is_enabled:
            return {}
        importlib.import_module("random")
        return {name: hash_state(source) for name, source in get_global_generators().items()}

    def add_seeded_globals(self, earlier_states: dict[str, bytes], replace: bool) -> None:
        """Register the global generators that were seeded since `read_global_states`.

        With `replace`, the new state also replaces a key that is registered.
        """
        for name, generator in get_global_generators().items() if self.is_enabled else ():
            state = hash_state(generator)
            if name in earlier_states:
                is_seeded = state != earlier_states[name]
            else:
                is_seeded = is_explicitly_seeded(generator)
            if is_seeded:
                registered = None if replace else self.generators.get(id(generator))
                self._register_generator(generator, registered[1] if registered else state)

    def list_unregistered_seeded(self, roots: Iterable[Any]) -> list[Any]:
        """Return the NumPy generators in `roots` that have a fixed seed and no stream."""
        generators = (g for g in find_generators(roots) if id(g) not in self.generators)
        entropies = (
            (g, getattr(getattr(g, "seed_seq", None), "entropy", None)) for g in generators
        )
        return [g for g, entropy in entropies if type(entropy) is int and entropy < 2**64]

    def start_task(self, task_index: int) -> None:
        for identity in list(self.generators):
            # NumPy's generators have no weak references. The two counted here are ours.
            if sys.getrefcount(self.generators[identity][0]) <= 2:
                del self.generators[identity]
            else:
                _seed_generator(*self.generators[identity], task_index)

    def _register_generator(self, generator: Any, key: bytes) -> None:
        if not self.seeds_globals and id(generator) in map(id, get_global_generators().values()):
            return
        self.generators[id(generator)] = generator, key
        if self.task_index != -1:
            _seed_generator(generator, key, self.task_index)


def _seed_generator(generator: Any, key: bytes, task_index: int) -> None:
    seed = int.from_bytes(hashlib.sha256(b"%b%d" % (key, task_index)).digest()[:16])
    if is_seed_sequence(generator):
        # Only its children change: a generator that the task seeds with it stays the same.
        pool = generator.pool
        generator.__init__(generator.entropy, spawn_key=(seed,), pool_size=generator.pool_size)
        generator.pool[:] = pool
    elif hasattr(generator, "getstate"):
        generator.seed(seed)
    elif not hasattr(generator, "_bit_generator"):
        # Unlike assigning a state, this also renews the seed sequence that `spawn` uses.
        generator.__init__(seed)
    elif type(generator._bit_generator).__name__ == "MT19937":
        generator.seed([seed >> shift & 0xFFFFFFFF for shift in range(0, 128, 32)])
    else:
        generator._bit_generator.__init__(seed)
        generator.set_state(generator.get_state(legacy=False) | {"has_gauss": 0})


def _get_state(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.state


def _to_plain_values(state: Any) -> Any:
    if isinstance(state, dict):
        return [_to_plain_values(value) for value in state.values()]
    return state.tolist() if hasattr(state, "tolist") else state


def _increment_unused_bits(word: int) -> int:
    """Change the first state word without changing the generator's output.

    The Mersenne Twister reads only the top bit of its first word again.
    """
    return word & ~_UNUSED_BITS | (word + 1) & _UNUSED_BITS
