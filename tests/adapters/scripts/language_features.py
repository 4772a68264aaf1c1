"""A script that uses many kinds of definition, and prints the checks that fail on slots.

Usage: language_features.py API, where API is serial, map, executor or job.
"""

# ruff: noqa: PIE796, UP047

import abc
import annotationlib
import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import json
import operator
import pickle
import sys
import typing
from typing import TYPE_CHECKING, NamedTuple, NewType, NotRequired, Protocol, TypedDict

import spits

if TYPE_CHECKING:
    from decimal import Decimal

CHECKS = {}


def expect(expected):
    """Register a function without arguments, and the value that it must return."""

    def register(function):
        CHECKS[function.__name__] = function, expected
        return function

    return register


def scale(value: Decimal, factor: Invoice | None = None) -> list[Decimal]:
    return [value * 2]


@dataclasses.dataclass
class Invoice:
    amount: Decimal
    parent: Invoice | None = None
    tags: list[str] = dataclasses.field(default_factory=list)
    currency: typing.ClassVar[str] = "EUR"
    discount: dataclasses.InitVar[int] = 0

    def __post_init__(self, discount):
        self.amount -= discount


@expect(([6], ["value", "factor", "return"], "Decimal"))
def check_deferred_function_annotations():
    annotations = annotationlib.get_annotations(scale, format=annotationlib.Format.FORWARDREF)
    return scale(3), list(annotations), annotations["value"].__forward_arg__


@expect(({"amount": 7, "parent": None, "tags": []}, ["amount", "parent", "tags"], 9))
def check_deferred_dataclass_annotations():
    invoice = Invoice(10, discount=3)
    names = [field.name for field in dataclasses.fields(Invoice)]
    return dataclasses.asdict(invoice), names, dataclasses.replace(invoice, amount=9).amount


type Pair[T] = tuple[T, T]
type Tree = int | list[Tree]
type Nested[T] = T | list[Nested[T]]
type Meters = float
UserId = NewType("UserId", int)
Arguments = typing.ParamSpec("Arguments")
Number = typing.TypeVar("Number", bound=float)


def measure(pair: Pair[int], tree: Tree, user: UserId) -> Meters:
    return sum(pair) + user


@expect((7, "Pair", ["T"], True, "Tree", True, True))
def check_type_aliases():
    hints = typing.get_type_hints(measure)
    return (
        measure((1, 2), [1], UserId(4)),
        Pair.__name__,
        [parameter.__name__ for parameter in Pair.__type_params__],
        Meters.__value__ is float,
        Tree.__name__,
        hints["return"] is Meters,
        hints["user"] is UserId and UserId.__supertype__ is int,
    )


@expect((True, True))
def check_recursive_alias_values():
    [parameter] = Nested.__type_params__
    return (
        typing.get_args(Tree.__value__) == (int, list[Tree]),
        typing.get_args(Nested.__value__) == (parameter, list[Nested[parameter]]),
    )


class Node[Child: Node, Price: Decimal]:
    pass


@expect(True)
def check_recursive_bound():
    return Node.__type_params__[0].__bound__ is Node


def negate(function: typing.Callable[Arguments, Number]) -> typing.Callable[Arguments, Number]:
    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Number:
        return -function(*args, **kwargs)

    return wrapper


@negate
def add(left: int, right: int = 2, *, extra: int = 0) -> int:
    """Add."""
    return left + right + extra


@expect((-4, "add", "Add.", "(left: int, right: int = 2, *, extra: int = 0) -> int", -3))
def check_decorated_function():
    return add(1, extra=1), add.__name__, add.__doc__, str(inspect.signature(add)), negate(abs)(3)


@dataclasses.dataclass
class Box[T: (int, str), *Rest, **Parameters]:
    item: T

    def convert[U](self, function: typing.Callable[[T], U]) -> Box[U]:
        return Box(function(self.item))


class Stack[T = int](list[T]):
    def peek(self) -> T:
        return self[-1]


class IntStack(Stack[int]):
    pass


def get_first[T](items: list[T]) -> T:
    return items[0]


@expect(("5", ["T", "Rest", "Parameters"], 2, 3, ["T"], True))
def check_generic_definitions():
    return (
        Box(5).convert(str).item,
        [parameter.__name__ for parameter in Box.__type_params__],
        Stack[int]([1, 2]).peek(),
        IntStack([3]).peek(),
        [parameter.__name__ for parameter in get_first.__type_params__],
        Stack.__type_params__[0].__default__ is int,
    )


class Planet(enum.Enum):
    EARTH = (6, 2)
    MARS = (3, 1)
    TERRA = (6, 2)

    def __init__(self, mass, radius):
        self.mass, self.radius = mass, radius

    @property
    def density(self):
        return self.mass / self.radius

    @classmethod
    def _missing_(cls, value):
        return cls.MARS


class Status(enum.IntEnum):
    def __new__(cls, code, phrase):
        member = int.__new__(cls, code)
        member._value_, member.phrase = code, phrase
        return member

    OK = 200, "fine"
    GONE = 410, "gone"


class Color(enum.StrEnum):
    RED = enum.auto()
    CRIMSON = "red"
    BLUE = enum.auto()


class Access(enum.Flag):
    READ = 1
    WRITE = 2
    RUN = 4
    EDIT = READ | WRITE


class Bits(enum.IntFlag):
    LOW = 1
    HIGH = 2


class Shape(enum.Enum):
    LINE = [1]  # noqa: RUF012
    name_length = enum.nonmember(4)


Weekday = enum.Enum("Weekday", "MONDAY TUESDAY")


@expect((3.0, True, ["EARTH", "MARS"], ["EARTH", "MARS", "TERRA"], "MARS", "<Planet.MARS: (3, 1)>"))
def check_enum_with_attributes():
    names = [planet.name for planet in Planet]
    is_alias = Planet.TERRA is Planet.EARTH is Planet((6, 2)) is Planet["TERRA"]
    members = list(Planet.__members__)
    return Planet.EARTH.density, is_alias, names, members, Planet(0).name, repr(Planet.MARS)


@expect(("gone", 201, "200", "RED", "blue!", "LINE", 4, 2))
def check_mixed_in_enums():
    return (
        Status(410).phrase,
        Status.OK + 1,
        f"{Status.OK}",
        Color.CRIMSON.name,
        Color("blue") + "!",
        Shape([1]).name,
        Shape.name_length,
        Weekday.TUESDAY.value,
    )


@expect((True, "READ|RUN", ["READ", "WRITE"], "RUN", 11))
def check_flags():
    is_same = Access.READ | Access.WRITE is Access.EDIT
    names = [flag.name for flag in Access.EDIT]
    return is_same, Access(5).name, names, (~Access.EDIT).name, int(Bits.LOW | Bits.HIGH | 8)


class Point(NamedTuple):
    x: int
    y: Decimal = 0

    def get_sum(self):
        return self.x + self.y


class Labelled[T](NamedTuple):
    label: T


Span = collections.namedtuple("Span", "start stop", defaults=[9])


@expect((1, "Point(x=1, y=5)", {"start": 1, "stop": 9}, ("x", "y"), "a"))
def check_named_tuples():
    point = Point(1)
    label = Labelled[str]("a").label
    return point.get_sum(), repr(point._replace(y=5)), Span(1)._asdict(), Point._fields, label


class Movie(TypedDict):
    title: str
    year: NotRequired[int]


class Sequel(Movie, total=False):
    budget: Decimal


@expect(({"title": "a"}, ["title"], ["budget", "year"], ["title", "year"], False))
def check_typed_dictionaries():
    required, optional = sorted(Sequel.__required_keys__), sorted(Sequel.__optional_keys__)
    hints = list(typing.get_type_hints(Movie))
    return Sequel(title="a"), required, optional, hints, Sequel.__total__


@typing.runtime_checkable
class Peekable(Protocol):
    def peek(self) -> object: ...


class Constant(Peekable):
    def peek(self):
        return 1


@expect((True, False, 1, "TypeError"))
def check_protocols():
    matches = isinstance(Stack(), Peekable), isinstance([], Peekable)
    return *matches, Constant().peek(), get_error_name(Peekable)


class Animal(abc.ABC):
    @abc.abstractmethod
    def speak(self): ...

    def describe(self):
        return f"says {self.speak()}"


class Dog(Animal):
    def speak(self):
        return "woof"

    def describe(self):
        return "dog " + super().describe()


Animal.register(range)


def get_error_name(function, *args):
    try:
        function(*args)
    except Exception as error:
        return type(error).__name__
    return None


@expect(("dog says woof", "TypeError", True))
def check_abstract_classes():
    return Dog().describe(), get_error_name(Animal), isinstance(range(1), Animal)


class Slotted:
    __slots__ = ("__hidden", "visible")

    def __init__(self, value):
        self.visible, self.__hidden = value, -value

    def __eq__(self, other):
        return (self.visible, self.__hidden) == (other.visible, other.__hidden)


@dataclasses.dataclass(slots=True, frozen=True, order=True)
class Version:
    major: int
    minor: int = 0


@expect((False, "AttributeError", "FrozenInstanceError", True, 1))
def check_slots():
    return (
        hasattr(Slotted(1), "__dict__") or hasattr(Version(1), "__dict__"),
        get_error_name(setattr, Slotted(1), "other", 1),
        get_error_name(setattr, Version(1), "major", 2),
        Version(1) < Version(1, 1),
        len({Version(1), Version(1, 0)}),
    )


class Tagged(type):
    created: typing.ClassVar = []

    def __new__(metaclass, name, bases, namespace, *, tag):
        Tagged.created.append(name)
        return super().__new__(metaclass, name, bases, namespace | {"tag": tag})

    def __init__(cls, *args, tag):
        super().__init__(*args)

    def __len__(cls):
        return len(cls.tag)


class Widget(metaclass=Tagged, tag="abc"):
    pass


class Untagged(metaclass=Tagged, tag=""):
    """This class is false."""


@expect(("abc", 3, 0, ["Widget", "Untagged"]))
def check_metaclasses():
    return Widget().tag, len(Widget), len(Untagged), Tagged.created


class Plugin:
    registry: typing.ClassVar = {}

    def __init_subclass__(cls, *, key):
        assert key not in Plugin.registry
        Plugin.registry[key] = cls


class CsvPlugin(Plugin, key="csv"):
    separator = ","


class TsvPlugin(CsvPlugin, key="tsv"):
    separator = "\t"


@expect({"csv": ",", "tsv": "\t"})
def check_subclass_registry():
    return {key: cls().separator for key, cls in Plugin.registry.items()}


class Exporter:
    pass


class JsonExporter(Exporter):
    pass


class XmlExporter(Exporter):
    pass


@expect(["JsonExporter", "XmlExporter"])
def check_subclass_discovery():
    return [cls.__name__ for cls in Exporter.__subclasses__()]


class Doubled:
    def __set_name__(self, owner, name):
        self.name = f"_{name}"

    def __get__(self, instance, owner):
        return self if instance is None else getattr(instance, self.name) * 2


class Circle:
    diameter = Doubled()

    def __init__(self, radius):
        self._diameter = radius

    @property
    def radius(self):
        return self._diameter

    @radius.setter
    def radius(self, value):
        self._diameter = value

    @functools.cached_property
    def area(self):
        return 3 * self.radius**2

    @functools.cache  # noqa: B019
    def get_multiple(self, factor):
        return self.radius * factor

    @staticmethod
    @functools.lru_cache(maxsize=2, typed=True)
    def get_type_name(value):
        return type(value).__name__

    @classmethod
    def create_unit(cls):
        return cls(1)

    @functools.singledispatchmethod
    def grow(self, amount):
        return "other"

    @grow.register
    def _(self, amount: int):
        return self.radius + amount

    get_triple = functools.partialmethod(get_multiple, 3)

    class Style:
        width = 2


@expect((4, 12, 8, 6, ["int", "float"], 3, "other", 2))
def check_descriptors():
    circle = Circle.create_unit()
    circle.radius = 2
    return (
        circle.diameter,
        circle.area,
        circle.get_multiple(4),
        circle.get_triple(),
        [Circle.get_type_name(1), Circle.get_type_name(1.0)],
        circle.grow(1),
        circle.grow("a"),
        Circle.Style.width,
    )


class QuotaError(ValueError):
    def __init__(self, user, *, limit):
        super().__init__(f"{user} is over {limit}")
        self.user, self.limit = user, limit

    def __eq__(self, other):
        return (self.args, vars(self)) == (other.args, vars(other))

    __hash__ = ValueError.__hash__


class MissingFileError(OSError):
    def __init__(self, path):
        super().__init__(2, "missing", path)

    def __eq__(self, other):
        return (self.errno, self.filename, str(self)) == (other.errno, other.filename, str(other))

    __hash__ = OSError.__hash__


@expect(("a is over 3", 3))
def check_exception_classes():
    try:
        raise QuotaError("a", limit=3)
    except ValueError as error:
        return str(error), error.limit


@functools.cache
def fibonacci(index):
    return index if index < 2 else fibonacci(index - 1) + fibonacci(index - 2)


fibonacci.unit = "rabbits"


@expect((23416728348467685, None, "rabbits"))
def check_cached_function():
    return fibonacci(80), fibonacci.cache_info().maxsize, fibonacci.unit


@functools.singledispatch
def render(value):
    return "object"


@render.register
def _(value: int | float):
    return "number"


@render.register(list)
def _(value):
    return [render(item) for item in value]


@render.register
def _(value: Animal):
    return value.speak()


@expect(["number", "object", ["woof"]])
def check_single_dispatch():
    return render([1.5, "a", [Dog()]])


def create_accumulator():
    total = 0

    def set_total(value):
        nonlocal total
        total = value

    return set_total, lambda: total


set_total, get_total = create_accumulator()


@expect(8)
def check_shared_nonlocal():
    set_total(8)
    return get_total()


def handle_square(value):
    return value * value


def _handle_cube(value):
    return value**3


@expect((9, 27, 16))
def check_computed_global_names():
    square, cube = (globals()[name] for name in ("handle_square", "_handle_cube"))
    return square(3), cube(3), eval("handle_square(4)")


def handle_half(value):
    return value / 2


@expect(1.5)
def check_attribute_of_own_module():
    return getattr(sys.modules[__name__], "handle_" + "half")(3)


ROWS = [1]
SAME_ROWS = ROWS
TABLES = {"rows": ROWS}
NOT_GIVEN = object()


def get_rows():
    return ROWS


def is_given(value=NOT_GIVEN):
    return value is not NOT_GIVEN


@expect((True, False, True))
def check_aliased_globals():
    return get_rows() is SAME_ROWS is TABLES["rows"], is_given(), is_given(None)


@contextlib.contextmanager
def provide_value(value):
    yield value + 1


@expect((2, 4))
def check_library_decorators_and_patterns():
    with provide_value(1) as value:
        match Version(value, 4):
            case Version(major, minor):
                return major, minor


@expect(True)
def check_plain_pickle_of_script_objects():
    values = [Version(1), Planet.MARS, Point(1), handle_square, fibonacci, Circle.Style]
    return pickle.loads(pickle.dumps(values)) == values


VALUES = {
    "dataclass": Invoice(3, Invoice(4), ["a"]),
    "generic dataclass": Box(1),
    "list subclass": IntStack([1]),
    "enum": Planet.TERRA,
    "int enum": Status.GONE,
    "str enum": Color.BLUE,
    "functional enum": Weekday.MONDAY,
    "flag": Access.EDIT,
    "flag combination": Access.READ | Access.RUN,
    "int flag": Bits.LOW | 8,
    "named tuple": Point(1, 2),
    "generic named tuple": Labelled("a"),
    "collections named tuple": Span(1),
    "slots": Slotted(2),
    "frozen slots dataclass": Version(1, 2),
    "exception with keyword": QuotaError("a", limit=1),
    "OSError subclass": MissingFileError("a.txt"),
    "marker": NOT_GIVEN,
    "class": TsvPlugin,
    "false class": Untagged,
    "nested class": Circle.Style,
    "typed dictionary": Sequel,
    "protocol": Peekable,
    "function": handle_square,
    "decorated function": add,
    "cached function": fibonacci,
    "dispatch function": render,
    "class method": Circle.create_unit,
    "alias": Pair,
    "recursive alias": Tree,
    "new type": UserId,
    "type variable": Number,
    "parameter specification": Arguments,
}
if __name__ != "__main__":  # a value that names only importable classes is a standard pickle
    del VALUES["marker"]


def call_check(name):
    try:
        return CHECKS[name][0]()
    except Exception as error:
        return repr(error)


def is_same(value, other):
    return type(value) is type(other) and value == other


def compare_value(name, value):
    """Return the value of a task, whether it equals the slot's global, and that global."""
    return value, is_same(value, VALUES[name]), VALUES[name]


class Apply(spits.Job):
    ordered = True

    def __init__(self, function, *columns):
        self.function, self.columns = function, columns

    def tasks(self):
        return zip(*self.columns, strict=True)

    def work(self, task):
        return self.function(*task)

    def begin(self):
        self.results = []

    def commit(self, task, result):
        self.results.append(result)

    def finish(self):
        return self.results


def map_on_executor(function, *columns):
    with spits.Executor(1) as executor:
        futures = [executor.submit(function, *row) for row in zip(*columns, strict=True)]
    return [future.exception() or future.result() for future in futures]


MAP_FUNCTIONS = {
    "serial": map,
    "map": functools.partial(spits.map, workers=1, retries=0),
    "executor": map_on_executor,
    "job": lambda *arguments: spits.run(Apply(*arguments), workers=1, retries=0),
}


def main():
    map_function, mismatches = MAP_FUNCTIONS[sys.argv[1]], {}
    functions = [function for function, _ in CHECKS.values()]
    for role, results in (
        ("global", map_function(call_check, list(CHECKS))),
        ("task", map_function(operator.call, functions)),
    ):
        for (name, (_, expected)), result in zip(CHECKS.items(), results, strict=True):
            if result != expected:
                mismatches[f"{name} as a {role}"] = repr(result)
    results = map_function(compare_value, list(VALUES), list(VALUES.values()))
    for (name, value), result in zip(VALUES.items(), results, strict=True):
        if type(result) is not tuple or not all(
            map(is_same, result, (value, True, value), strict=True)
        ):
            mismatches[name] = repr(result)
    print(json.dumps({"mismatches": mismatches, "check_count": len(CHECKS) + len(VALUES)}))


if __name__ == "__main__":
    main()
