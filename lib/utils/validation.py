"""The types of what users write in files and flags. pydantic checks them, and a failure becomes one line."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from .errors import UserError, suggest, suggest_or_list

T = TypeVar("T")
_adapter = cache(TypeAdapter)


def scalar(wanted: str, kind: Any = float, *steps: Callable[[Any], Any], **bounds: Any) -> BeforeValidator:
    """Read one value from its text, then pass it through `steps`. A failure says "'x' is not WANTED"."""
    adapter: TypeAdapter[Any] = TypeAdapter(Annotated[(kind, Field(**bounds), *map(AfterValidator, steps))])

    def convert(value: object) -> object:
        if value is None or isinstance(value, list | dict):
            raise ValueError(f"expected a single value: {wanted}")
        try:
            return adapter.validate_python(str(value).strip())
        except ValidationError:
            raise ValueError(f"{str(value)!r} is not {wanted}") from None

    return BeforeValidator(convert)


def number(wanted: str, **bounds: float) -> BeforeValidator:
    """A finite number within pydantic's bounds `gt`, `ge`, `lt` and `le`."""
    return scalar(wanted, float, allow_inf_nan=False, **bounds)


def whole_number(minimum: int, maximum: int | None = None) -> BeforeValidator:
    """A whole number, which may be written as `1e3`."""
    wanted = f"a whole number from {minimum} {f'to {maximum}' if maximum else 'up'}"
    return scalar(wanted, float, _adapter(int).validate_python, ge=minimum, le=maximum or 2**53 - 1)


def one_of(*words: str) -> BeforeValidator:
    """One of the words, in any case."""
    return scalar(f"one of {', '.join(words)}", str, str.lower, _adapter(Literal[words]).validate_python)


def as_list(value: object) -> list[object]:
    """Let a single value stand for a list of one."""
    return value if isinstance(value, list) else [value]


Natural = Annotated[int, whole_number(0)]
PositiveInt = Annotated[int, whole_number(1)]
Positive = Annotated[float, number("a number above 0", gt=0)]
NonNegative = Annotated[float, number("a number from 0 up", ge=0)]
Fraction = Annotated[float, number("a fraction from 0 to below 1 (write 0.1 for 10%)", ge=0, lt=1)]
Share = Annotated[float, number("a share from 0 to 1 (write 0.75 for 75%)", ge=0, le=1)]
Switch = Annotated[bool, scalar("true or false", bool)]
OneOrMore = Annotated[list[T], Field(min_length=1), BeforeValidator(as_list)]


def spell_key(key: str) -> str:
    """Return a key in lower case, with underscores for hyphens."""
    return key.strip().lower().replace("-", "_")


class Document(BaseModel):
    """A mapping whose keys may have any case, and hyphens for underscores. An unknown key is an error."""

    @model_validator(mode="before")
    @classmethod
    def _spell_keys(cls, content: object) -> object:
        if not isinstance(content, dict):
            return content
        known, spelt = {name.lower(): name for name in cls.model_fields}, {}
        for key, value in content.items():
            name = known.get(spell_key(key))
            if name is None:
                raise ValueError(f"there is no key {key!r}{suggest_or_list(key, cls.model_fields)}")
            spelt[name] = value
        return spelt


def _explain(problem: Any, section: str) -> str:
    parts = (f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in problem["loc"] if part != "[key]")
    where = (section + "".join(parts)).lstrip(".")
    if problem["type"] == "missing":
        keys = problem["input"] if isinstance(problem["input"], dict) else ()
        return f"{where} is missing{suggest(str(problem['loc'][-1]), keys, 'is it misspelt as')}"
    if problem["type"] == "too_short" and not problem["input"]:
        return f"{where or 'it'} is empty"
    messages = {"value_error": problem.get("ctx", {}).get("error"), "model_type": "expected `key: value` pairs"}
    return f"{where}{': ' * bool(where)}{messages.get(problem['type'], problem['msg'].lower())}"


def validate(kind: object, content: Any, source: object = "", section: str = "") -> Any:
    """Convert `content` to the type `kind`. A UserError names the `source` file, and the place in its `section`."""
    try:
        return _adapter(kind).validate_python(content)
    except ValidationError as error:
        raise UserError(f"{source}{': ' * bool(source)}{_explain(error.errors()[0], section)}") from None
