"""Run many fault schedules: python -m tests.simulation.fuzz [SCHEDULE_COUNT [FIRST_SEED]]"""

import sys
from collections import Counter

import spits
from tests.simulation.simulator import DeterministicSimulator


class FuzzJob(spits.Job):
    unit = "schedules"

    def __init__(self, schedule_count=100_000, first_seed=0):
        self.seeds = range(first_seed, first_seed + schedule_count)

    def tasks(self):
        return self.seeds

    def work(self, seed):
        spits.count()
        return DeterministicSimulator(seed).run().event_counts

    def begin(self):
        self.event_counts = Counter()

    def commit(self, seed, event_counts):
        self.event_counts += event_counts + Counter(schedules=1)

    def finish(self):
        return self.event_counts


if __name__ == "__main__":
    event_counts = spits.run(FuzzJob(*map(int, sys.argv[1:])), retries=0, progress=True)
    for event_name, event_count in sorted(event_counts.items()):
        print(f"{event_count:>12,}  {event_name}")
