"""Selects the cheapest available spot pool of each type, and plans launches within the quota."""

from collections import Counter
from collections.abc import Iterator, Sequence

from spits.errors import UsageError
from spits_optimizer.model import FleetSnapshot, LaunchAction, SpotPrice, format_pool_name
from spits_optimizer.providers.aws.instance_types import counts_toward_quota, infer_vcpus


class PoolSelector:
    def __init__(self, snapshot: FleetSnapshot) -> None:
        self._snapshot = snapshot
        self._vcpus_by_type = {spec.type: spec.vcpus for spec in snapshot.specs}
        pools = snapshot.prices
        if not snapshot.specs:
            # Without candidate specs, an unpriced type is assumed available where it is running.
            priced_types = {pool.type for pool in pools}
            pools += tuple(
                SpotPrice(instance.type, instance.zone, instance.price)
                for instance in snapshot.instances
                if instance.spot and instance.type not in priced_types
            )
        self.available_pools = [
            pool
            for pool in sorted(pools, key=lambda pool: (pool.price, pool.zone, pool.type))
            if not snapshot.pools_in_backoff
            or format_pool_name(pool.type, pool.zone) not in snapshot.pools_in_backoff
        ]
        """The pools that are not in backoff, cheapest first."""
        self.cheapest_pools: dict[str, SpotPrice] = {}
        """The cheapest available pool, by instance type."""
        for pool in self.available_pools:
            self.cheapest_pools.setdefault(pool.type, pool)

    def get_quota_vcpus(self, instance_type: str, spot: bool = True) -> int:
        """Return the vCPUs that one instance takes from the quota, or 0 if no quota applies."""
        has_quota = self._snapshot.free_vcpus is not None
        if has_quota and spot and counts_toward_quota(instance_type):
            return self.get_vcpus(instance_type)
        return 0

    def get_vcpus(self, instance_type: str) -> int:
        """Return the vCPU count from the snapshot's specs, or else infer it from the name."""
        if instance_type in self._vcpus_by_type:
            return self._vcpus_by_type[instance_type]
        if vcpus := infer_vcpus(instance_type):
            return vcpus
        raise UsageError(
            f'The vCPUs of {instance_type} are not known. Add it to the snapshot\'s "specs".'
        )

    def plan_launches(
        self, preferred_types: Sequence[tuple[str, str]] = ()
    ) -> tuple[LaunchAction, ...]:
        """Plan one launch for each missing instance, until no type fits the quota.

        Each launch uses the first available (type, reason) pair of `preferred_types`, or else an
        initial type that the fleet lacks.
        """
        missing_count = self._snapshot.missing_instance_count
        if not missing_count:
            return ()
        initial_indices = self._list_missing_initial_indices() + [0] * missing_count
        free_vcpus = max(0, self._snapshot.free_vcpus or 0)
        launches = []
        for initial_index in initial_indices[:missing_count]:
            for instance_type, reason in self._iter_type_choices(preferred_types, initial_index):
                pool = self.cheapest_pools.get(instance_type)
                if pool is None or self.get_quota_vcpus(instance_type) > free_vcpus:
                    continue
                free_vcpus -= self.get_quota_vcpus(instance_type)
                launches.append(
                    LaunchAction(instance_type, pool.zone, f"{reason} {describe_pool(pool)}")
                )
                break
            else:
                break
        return tuple(launches)

    def _list_missing_initial_indices(self) -> list[int]:
        """List the indices into `initial_types` that no current instance accounts for."""
        unmatched_counts = Counter(instance.type for instance in self._snapshot.instances)
        missing_indices = []
        for index, instance_type in enumerate(self._snapshot.initial_types):
            unmatched_counts[instance_type] -= 1
            if unmatched_counts[instance_type] < 0:
                missing_indices.append(index)
        return missing_indices

    def _iter_type_choices(
        self, preferred_types: Sequence[tuple[str, str]], initial_index: int
    ) -> Iterator[tuple[str, str]]:
        """Yield the (type, reason) pairs for one launch, in order of preference."""
        yield from preferred_types
        initial_types = self._snapshot.initial_types
        initial_type = initial_types[initial_index] if initial_types else "a type"
        if initial_types:
            yield initial_type, f"{initial_type} is in the starting mix."
        substitutes = [*initial_types[initial_index:], *initial_types, *self.cheapest_pools]
        for substitute in dict.fromkeys(substitutes):
            yield substitute, f"{substitute} replaces {initial_type}, which is unavailable."


def describe_pool(pool: SpotPrice) -> str:
    return f"Its cheapest available zone is {pool.zone}, at ${pool.price:.4g}/h."
