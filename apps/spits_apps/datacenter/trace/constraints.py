"""Converts task constraints and machine attributes into bitmaps of eligible machines."""

import functools
from collections.abc import Iterable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from spits_apps.datacenter.trace.tables import MICROSECONDS_PER_SECOND, TASK_KEY, reject_rows
from spits_apps.datacenter.workload import UNCONSTRAINED, pack_bitmap

EQUAL, NOT_EQUAL, LESS_THAN, GREATER_THAN = range(4)

Rule = tuple[int, str, str]
"""An operator, an attribute name and a value. A constraint is a set of rules that must all hold."""


def add_constraint_column(
    tasks: pl.DataFrame, constraint_blocks: Iterable[pl.DataFrame]
) -> tuple[pl.DataFrame, list[list[Rule]]]:
    """Return `tasks` with the column `constraint`, and the distinct rule sets that it indexes.

    A task gets the rule set whose time is nearest to its submission.
    """
    rule_ids: dict[Rule, int] = {}
    interned_blocks = [_intern_rules(rows, rule_ids) for rows in constraint_blocks]
    if not interned_blocks:
        return tasks.with_columns(constraint=UNCONSTRAINED), []
    task_rules = (
        pl.concat(interned_blocks)
        .group_by(*TASK_KEY, submit=pl.col("time") / MICROSECONDS_PER_SECOND)
        .agg(pl.col("rule").unique().sort())
    )
    distinct_sets = task_rules.select(pl.col("rule").unique().sort()).with_row_index("constraint")
    task_constraints = task_rules.join(distinct_sets, on="rule").drop("rule").sort("submit")
    tasks = tasks.join_asof(
        task_constraints, on="submit", by=TASK_KEY, strategy="nearest", check_sortedness=False
    ).with_columns(pl.col("constraint").cast(pl.Int32).fill_null(UNCONSTRAINED))
    rules = list(rule_ids)
    rule_sets = [[rules[rule_id] for rule_id in ids] for ids in distinct_sets["rule"].to_list()]
    return tasks, rule_sets


def compute_eligible_machines(
    rule_sets: list[list[Rule]], machine_ids: pl.Series, attribute_blocks: Iterable[pl.DataFrame]
) -> NDArray[np.uint8]:
    """Return, for each rule set, a bitmap of the machines that satisfy it."""
    attribute_names = list({attribute for rules in rule_sets for _, attribute, _ in rules})
    attributes = _read_first_values(attribute_names, attribute_blocks)

    @functools.cache
    def get_machine_values(attribute: str) -> pl.Series:
        rows = attributes.filter(attribute=attribute)
        return machine_ids.replace_strict(
            rows["machine"], rows["value"], default="", return_dtype=pl.String
        )

    @functools.cache
    def evaluate_rule(operator: int, attribute: str, value: str) -> NDArray[np.uint8]:
        machine_values = get_machine_values(attribute)
        if operator in (EQUAL, NOT_EQUAL):
            is_equal = (machine_values == value).to_numpy()
            return pack_bitmap(is_equal if operator == EQUAL else ~is_equal)
        numbers = machine_values.cast(pl.Int64, strict=False).fill_null(0).to_numpy()
        threshold = int(value or 0)
        return pack_bitmap(numbers < threshold if operator == LESS_THAN else numbers > threshold)

    empty_matrix = pack_bitmap(np.zeros((0, len(machine_ids)), np.bool_))
    bitmaps = (
        np.bitwise_and.reduce([evaluate_rule(*rule) for rule in rules]) for rules in rule_sets
    )
    return np.vstack([empty_matrix, *bitmaps])


def _read_first_values(
    attribute_names: list[str], attribute_blocks: Iterable[pl.DataFrame]
) -> pl.DataFrame:
    """Return each machine's first value of each attribute. As in the thesis, it never changes."""
    values = pl.DataFrame(schema={"machine": pl.Int64, "attribute": pl.String, "value": pl.String})
    if not attribute_names:
        return values
    for rows in attribute_blocks:
        relevant_rows = rows.filter(pl.col("attribute").is_in(attribute_names), deleted=0)
        values = pl.concat([values, relevant_rows.select(values.columns)])
        values = values.unique(["machine", "attribute"], keep="first", maintain_order=True)
    return values


def _intern_rules(rows: pl.DataFrame, rule_ids: dict[Rule, int]) -> pl.DataFrame:
    """Replace the text of each rule, which is most of a row's size, by its id in `rule_ids`."""
    value = pl.col("value")
    is_not_integer = (value != "") & value.cast(pl.Int64, strict=False).is_null()
    reject_rows(
        rows,
        (pl.col("operator") >= LESS_THAN) & is_not_integer,
        "value",
        "is not a whole number, which less-than and greater-than need",
    )
    rule_columns = ["operator", "attribute", "value"]
    rules = rows.select(rule_columns).unique(maintain_order=True)
    ids = [rule_ids.setdefault(rule, len(rule_ids)) for rule in rules.iter_rows()]
    rules = rules.with_columns(rule=pl.Series(ids, dtype=pl.Int32))
    return rows.join(rules, on=rule_columns).select(*TASK_KEY, "time", "rule")
