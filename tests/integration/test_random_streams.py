"""No two tasks get the same draws from a generator that the code captured."""

import json

SCRIPT = """
import functools, json, random, sys
from random import gauss
import numpy as np
import spits
import seeded

GLOBAL = random.Random(1)
MODERN = np.random.default_rng(2)
LEGACY = np.random.RandomState(3)

def create_sampler():
    generator = np.random.Generator(np.random.Philox(4))
    return lambda: generator.random()

SAMPLER = create_sampler()

def draw_all(_):
    child = MODERN.spawn(1)[0]
    return [
        gauss(0, 1), GLOBAL.random(), MODERN.random(), child.random(), LEGACY.normal(),
        SAMPLER(), *seeded.draw_samples(),
    ]

class Sampling(spits.Job):
    ordered = True
    def __init__(self): self.generator = np.random.default_rng(5)
    def tasks(self): return range(60)
    def setup_worker(self): self.slot_generator = random.Random(6)
    def work(self, index):
        return [self.generator.random(), self.slot_generator.random(), *draw_all(index)]
    def begin(self): self.rows = []
    def commit(self, index, row): self.rows.append(row)
    def finish(self): return self.rows

def draw_from(generator, _):
    return [generator.random()]

workers = int(sys.argv[1])
rows = {
    "map": list(spits.map(draw_all, range(60), workers=workers)),
    "second map": list(spits.map(draw_all, range(60), workers=workers)),
    "job": spits.run(Sampling(), workers=workers),
}
with spits.Executor(workers) as pool:
    rows["executor"] = list(pool.map(draw_all, range(60)))
    partial = functools.partial(draw_from, np.random.default_rng(7))
    rows["partial"] = list(pool.map(partial, range(60)))
print(json.dumps(rows))
"""

SEEDED_MODULE = """
import random
import numpy as np
random.seed(8)
np.random.seed(9)
OWN = np.random.default_rng(10)
def draw_samples():
    return random.random(), np.random.rand(), OWN.random()
"""


def test_draws_are_distinct_and_independent_of_worker_count(sandbox):
    sandbox.write_file("seeded.py", SEEDED_MODULE)
    sandbox.write_file("script.py", SCRIPT)
    one_slot, three_slots = (sandbox.start_python("script.py", count) for count in (1, 3))
    rows = json.loads(one_slot.assert_exit_status().out)
    draws = [draw for table in rows.values() for row in table for draw in row]
    assert len(set(draws)) == len(draws) == 60 * (9 + 9 + 11 + 9 + 1)
    assert json.loads(three_slots.assert_exit_status().out) == rows


def test_retry_repeats_draws_and_user_seeds_are_untouched(sandbox):
    sandbox.write_job(
        """
        import random
        import numpy as np

        CAPTURED = random.Random(1)

        def draw_samples(seed, argument):
            append_line("draws", CAPTURED.random())
            if create_once("failed"):
                raise OSError("once")
            random.seed(seed)
            return random.random(), argument.random(), np.random.default_rng(seed).random()

        def draw_serially(seed):
            generators = random.Random(seed), *map(np.random.default_rng, (seed + 1, seed))
            return tuple(generator.random() for generator in generators)

        random.seed(2)
        arguments = [np.random.default_rng(1)]
        assert list(spits.map(draw_samples, [0], arguments, workers=1)) == [draw_serially(0)]
        first_attempt, retry = Path("draws").read_text().split()
        assert first_attempt == retry
        with spits.Executor(1) as pool:
            future = pool.submit(draw_samples, 3, np.random.default_rng(4))
        assert future.result() == draw_serially(3)
        # The caller's own draws are as if there had been no run.
        assert CAPTURED.random() == random.Random(1).random()
        assert random.random() == random.Random(2).random()
        """
    )
    sandbox.start_python("job.py").assert_exit_status()


def test_global_generator_seeded_in_setup_or_by_late_import_gives_distinct_draws(sandbox):
    sandbox.write_file("late.py", "import random\nrandom.seed(1)\ndraw_sample = random.random")
    sandbox.write_job(
        """
        import importlib

        def draw_late(_):
            import late
            return late.draw_sample()

        def seed_globals():
            importlib.import_module("random").seed(0)

        def draw_global(_):
            return importlib.import_module("random").random()

        with spits.Executor(2, initializer=seed_globals, max_tasks_per_child=2) as pool:
            assert len(set(pool.map(draw_global, range(6)))) == 6
        draws = [list(spits.map(draw_late, range(40), workers=count)) for count in (1, 2)]
        assert len(set(draws[0])) == 40 and draws[0] == draws[1]
        """
    )
    sandbox.start_python("job.py").assert_exit_status()


def test_lazily_created_generators_and_seed_sequences_give_distinct_draws(sandbox):
    sandbox.write_file(
        "deferred.py",
        """
        import functools
        import numpy as np
        @functools.cache
        def get_generator(): return np.random.default_rng(1)
        """,
    )
    sandbox.write_job(
        """
        import numpy as np, deferred
        ROOT, SEED, GENERATOR = np.random.SeedSequence(2), 3, None

        def get_generator():
            global GENERATOR
            if GENERATOR is None:
                GENERATOR = np.random.default_rng(SEED)
            return GENERATOR

        def draw_samples(_):
            assert np.random.default_rng(ROOT).random() == np.random.default_rng(2).random()
            child = np.random.default_rng(ROOT.spawn(1)[0])
            return child.random(), get_generator().random(), deferred.get_generator().random()

        with spits.Executor(1, max_tasks_per_child=2) as pool:
            assert len({draw for row in pool.map(draw_samples, range(4)) for draw in row}) == 12

        class Job(SumJob):
            generator = None
            def work(self, index):
                self.generator = self.generator or np.random.default_rng(4)
                return self.generator.random()

        try:
            spits.run(Job(), workers=1)
        except spits.TaskFailed as error:
            print(error)
        """
    )
    assert "Create it in setup_worker()" in sandbox.start_python("job.py").assert_exit_status().out
