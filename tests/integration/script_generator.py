"""Generates small programs from a seed, whose outcome does not depend on the order of the tasks.

A program is a module, `library.py`, and a script, `script.py`. The script defines a chain of
steps from int to int, changes the state that they read, and runs `process` on each item through the
API that its first argument names. It prints each item's value or exception, and the log records.
"""

import random
import re
import textwrap
from typing import NamedTuple

ITEM_COUNT = 6


class StepTemplate(NamedTuple):
    """In each text, `@` is the step's index, `$A` to `$C` are numbers, `$PREVIOUS` is a step."""

    definition: str
    """Defines the callable `step@`."""
    mutation: str = ""
    """Runs in the script after all definitions. `$M.` is the prefix of the step's module."""


STEP_TEMPLATES = {
    "global": StepTemplate(
        """
        FACTOR@ = $A
        def step@(value): return $PREVIOUS(value) * FACTOR@
        """,
        "$M.FACTOR@ = $B",
    ),
    "aliased container": StepTemplate(
        """
        ROWS@ = [$A]
        TABLE@ = {"rows": ROWS@}
        def step@(value): return $PREVIOUS(value) + sum(TABLE@["rows"]) * (TABLE@["rows"] is ROWS@)
        """,
        "$M.ROWS@.append($B)",
    ),
    "closure": StepTemplate(
        """
        def create_step@(offset):
            def set_offset(value):
                nonlocal offset
                offset = value
            return set_offset, lambda value: $PREVIOUS(value + offset)
        set_offset@, step@ = create_step@($A)
        """,
        "$M.set_offset@($B)",
    ),
    "default argument": StepTemplate(
        """
        def step@(value, offsets=[$A], *, factor=$B):
            return $PREVIOUS(value) * factor + sum(offsets)
        """,
        "$M.step@.__defaults__[0].append($C)",
    ),
    "class attribute": StepTemplate(
        """
        class Base@:
            offset = $A
            def apply(self, value): return $PREVIOUS(value) + self.offset
        class Child@(Base@):
            def apply(self, value): return super().apply(value) * $B
        step@ = Child@().apply
        """,
        "$M.Base@.offset = $C",
    ),
    "replaced method": StepTemplate(
        """
        class Model@:
            def get_weight(self): return $A
            def __call__(self, value): return $PREVIOUS(value) + self.get_weight()
        step@ = Model@()
        """,
        "$M.Model@.get_weight = lambda self: $B",
    ),
    "nested object": StepTemplate(
        """
        @dataclasses.dataclass(slots=True)
        class Options@:
            depth: int
            parent: Options@ | None = None
        OPTIONS@ = Options@($A, Options@($B))
        def step@(value): return $PREVIOUS(value + OPTIONS@.depth) - OPTIONS@.parent.depth
        """,
        "$M.OPTIONS@.parent.depth = $C",
    ),
    "enum": StepTemplate(
        """
        class Mode@(enum.Enum):
            LOW = 1, $A
            HIGH = 2, $B
            def __init__(self, code, weight): self.weight = weight
        MODE@ = Mode@.LOW
        def step@(value): return $PREVIOUS(value) + MODE@.weight + (MODE@ is Mode@.HIGH)
        """,
        "$M.MODE@ = $M.Mode@.HIGH",
    ),
    "cache": StepTemplate(
        """
        LIMIT@ = $A
        @functools.cache
        def step@(value): return $PREVIOUS(value) + LIMIT@
        """,
        "$M.LIMIT@ = $B",
    ),
    "single dispatch": StepTemplate(
        """
        @functools.singledispatch
        def weigh@(value): return $A
        def step@(value): return $PREVIOUS(value) + weigh@(value)
        """,
        "$M.weigh@.register(int, lambda value: value % $B)",
    ),
    "subclass registry": StepTemplate(
        """
        class Plugin@:
            registry = []
            def __init_subclass__(cls): Plugin@.registry.append(cls)
        class Builtin@(Plugin@):
            weight = $A
        def step@(value): return $PREVIOUS(value) + sum(cls.weight for cls in Plugin@.registry)
        """,
        "class Extension@($M.Plugin@): weight = $B",
    ),
    "partial": StepTemplate(
        """
        def combine@(weights, value): return $PREVIOUS(value) + weights["a"]
        step@ = functools.partial(combine@, {"a": $A})
        """,
        "$M.step@.args[0]['a'] = $B",
    ),
    "environment": StepTemplate(
        """
        def step@(value): return $PREVIOUS(value) + int(os.environ.get("STEP_OFFSET@", $A))
        """,
        "os.environ['STEP_OFFSET@'] = '$B'",
    ),
    "log record": StepTemplate(
        """
        logger@ = logging.getLogger("program.step@")
        def step@(value):
            logger@.debug("debug %d", value)
            logger@.warning("warning %d", value)
            return $PREVIOUS(value)
        """,
        "$M.logger@.setLevel(logging.DEBUG)",
    ),
    "relative file": StepTemplate(
        """
        REPEAT@ = $A
        def step@(value):
            os.makedirs("files/step@", exist_ok=True)
            with open(f"files/step@/{ITEM.get()}.txt", "w") as file:
                file.write(f"{value}\\n" * REPEAT@)
            return $PREVIOUS(value)
        """,
        "$M.REPEAT@ = 1000 * $B",
    ),
    "caught exception": StepTemplate(
        """
        class Skip@(Exception): pass
        def step@(value):
            try:
                if value % 2: raise Skip@(value + $A)
                return $PREVIOUS(value)
            except Skip@ as error:
                return $PREVIOUS(error.args[0])
        """
    ),
}

FAILURE_TEMPLATES = [
    "raise ValueError('rejected', item)",
    "{}[item]",
    "raise library.LimitError(item)",
    "raise ScriptError(item, reason='odd')",
    "open(f'missing-{item}.txt')",
]
RESULT_TEMPLATES = [
    "value",
    "Result(item, value)",
    "library.Pair(item, [value])",
    "{Sign.PLUS: value}",
]

IMPORTS = "import contextvars, dataclasses, enum, functools, logging, os, typing\n"

LIBRARY_HEADER = """
ITEM = contextvars.ContextVar("item")

class LimitError(Exception):
    def __init__(self, item): super().__init__(f"item {item} is over the limit")

class Pair(typing.NamedTuple):
    item: int
    values: list[int]

def step0(value): return value
"""

SCRIPT_HEADER = """
import json, sys
import library, spits

class ITEM:
    get = staticmethod(lambda: library.ITEM.get())

class ScriptError(Exception):
    def __init__(self, item, *, reason): super().__init__(f"{item}: {reason}")

@dataclasses.dataclass(frozen=True)
class Result:
    item: int
    value: int

class Sign(enum.Enum):
    PLUS = 1
"""

SCRIPT_FOOTER = """
def process(output, item):
    library.ITEM.set(item)
    if item == $FAILING_ITEM:
        $FAILURE
    value = $PREVIOUS(item)
    output.mkdir(exist_ok=True)
    (output / f"{item}.txt").write_text(str(value))
    logging.getLogger("program").info("item %d", item)
    return $RESULT

class Process(spits.Job):
    ordered = True
    def __init__(self, output: spits.Output): self.output = output
    def tasks(self): return ITEMS
    def work(self, item):
        try:
            return process(self.output, item)
        except Exception as error:
            return error
    def begin(self): self.results = []
    def commit(self, item, result): self.results.append(result)
    def finish(self): return self.results

def iter_results(api, options):
    function = functools.partial(process, spits.Output("output").absolute())
    if api == "serial":
        yield from map(function, ITEMS)
    elif api == "map":
        yield from spits.map(function, ITEMS, retries=0, **options)
    elif api == "executor":
        with spits.Executor(**options) as executor:
            yield from executor.map(function, ITEMS)
    else:
        for result in spits.run(Process("output"), **options):
            if isinstance(result, Exception):
                raise result
            yield result

class Recorder(logging.Handler):
    def emit(self, record): records.append([record.name, record.levelname, record.getMessage()])

ITEMS, records, outcomes = range($ITEM_COUNT), [], []
logging.getLogger("program").addHandler(Recorder())
logging.getLogger("program").setLevel(logging.INFO)
options = {"workers": 0, "dir": "run"} if sys.argv[2] == "isolated" else {"workers": 2}
try:
    for result in iter_results(sys.argv[1], options):
        outcomes.append([repr(result), type(result) in (int, dict, Result, library.Pair)])
except Exception as error:
    is_known = type(error) in (ScriptError, library.LimitError) or type(error).__module__
    outcomes.append([repr(error), str(error), is_known])
print(json.dumps({"outcomes": outcomes, "records": sorted(records)}))
"""


def generate_program(seed):
    """Return the source of each of the program's files, by file name."""
    generator = random.Random(seed)
    templates = generator.choices(list(STEP_TEMPLATES.values()), k=generator.randint(8, 14))
    library_step_count = generator.randint(2, len(templates) - 2)
    library, script, mutations = [IMPORTS, LIBRARY_HEADER], [IMPORTS, SCRIPT_HEADER], []
    previous_step = "step0"
    for index, template in enumerate(templates, 1):
        is_in_library = index <= library_step_count
        if index == library_step_count + 1:
            if generator.random() < 0.5:
                script.append(f"from library import {previous_step}\n")
            else:
                previous_step = f"library.{previous_step}"
        numbers = map(str, generator.sample(range(2, 30), 3))
        fields = dict(zip(("$A", "$B", "$C"), numbers, strict=True))
        fields |= {"$PREVIOUS": previous_step, "$M.": "library." if is_in_library else ""}
        definition, mutation = (fill_template(text, fields, index) for text in template)
        (library if is_in_library else script).append(definition)
        if generator.random() < 0.8:
            mutations.append(f"{mutation}\n")
        previous_step = f"step{index}"
    generator.shuffle(mutations)
    fields = {
        "$PREVIOUS": previous_step,
        # Only the last item may fail, as a serial loop does not start the items after a failure.
        "$FAILING_ITEM": str(generator.choice([None, ITEM_COUNT - 1])),
        "$FAILURE": generator.choice(FAILURE_TEMPLATES),
        "$ITEM_COUNT": str(ITEM_COUNT),
        "$RESULT": generator.choice(RESULT_TEMPLATES),
    }
    script += [*mutations, fill_template(SCRIPT_FOOTER, fields)]
    return {"library.py": "".join(library), "script.py": "".join(script)}


def fill_template(template, fields, step_index=None):
    text = textwrap.dedent(template)
    for name, value in fields.items():
        text = text.replace(name, value)
    return re.sub(r"(?<=\w)@", str(step_index), text)  # a decorator's `@` follows no name
