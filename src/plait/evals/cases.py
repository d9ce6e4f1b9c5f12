"""The cases of an eval, as a YAML or JSON file has them."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from plait.decoding import decode
from plait.errors import InvalidArgument, suggest
from plait.events import Outcome
from plait.limits import MAX_CASE_FILE_BYTES
from plait.types import explain


def _text(value: object) -> object:
    if isinstance(value, bool | int | float) or hasattr(value, "isoformat"):
        raise ValueError(f"YAML reads this as {value}, which is not text. Put it in quotes")
    return value


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


Text = Annotated[str, BeforeValidator(_text), Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
SomeTexts = Annotated[Texts, Field(min_length=1)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, given: object) -> object:
        for key, value in given.items() if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"there is no key {key!r:.60}. {suggest(str(key), cls.model_fields)}")
            if value is None:
                raise ValueError(f"{key} has no value. If its text begins with #, put it in quotes")
        return given


class Checks(_Part):
    """What a case's last answer, and the work that led to it, must be like."""

    status: Outcome | None = None
    equals: Text | None = None
    contains: SomeTexts | None = None
    lacks: SomeTexts | None = None
    matches: re.Pattern[str] | None = None
    output: Annotated[dict[str, Any], Field(min_length=1)] | None = None
    tools: Texts | None = None
    route: SomeTexts | None = None
    max_cost: Annotated[float, Field(ge=0)] | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    judge: Text | None = None

    def over(self, defaults: "Checks") -> "Checks":
        """These checks, with `defaults` for those that are not given."""
        return defaults.model_copy(update={name: value for name, value in self if value is not None})


class Case(_Part):
    """One conversation: a `message` or several, or else a `recording`."""

    name: Text | None = None
    message: SomeTexts | None = None
    recording: Path | None = None
    state: dict[str, Any] = Field(default_factory=dict)
    notes: Texts = Field(default_factory=list)
    answers: list[dict[str, Any]] = Field(default_factory=list)
    checks: Checks = Field(default_factory=Checks)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.message is None) == (self.recording is None):
            raise ValueError("a case needs either a message or a recording")
        if self.recording and (self.state or self.notes or self.answers):
            raise ValueError("a recording has its own state, notes and answers")
        if self.name and not self.name.isprintable():
            raise ValueError("a case's name must be one line of text")
        return self


class _CaseFile(_Part):
    checks: Checks = Field(default_factory=Checks)
    cases: Annotated[list[Case], Field(min_length=1)]


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, of which one would be lost, and aliases, which can grow without end."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise ValueError("it has an alias. Put what all cases share under 'checks', at the top")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        _unique((str(key.value), None) for key, _ in node.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        # YAML 1.1 reads a postcode such as 01234 in base 8, and a time such as 12:30 in base 60.
        if type(value) in (int, float) and re.search(r"^[-+]?0\d|:", node.value):
            raise ValueError(f"YAML reads {node.value:.60} as the number {value}. Put it in quotes")
        return value


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(
                f"the key {key!r:.60} is given twice in one place. For several values, use a list"
            )
        found[key] = value
    return found


def load_cases(paths: Iterable[Path]) -> list[Case]:
    """The cases of these files, each with a name of its own. A recording is a file of one case."""
    cases = [case for path in paths for case in _load(path)]
    if not cases:
        raise InvalidArgument("Give at least one file of cases.")
    for name, count in Counter(case.name for case in cases).items():
        if count > 1:
            raise InvalidArgument(f"{count} cases are called {name!r}. Give each a name of its own.")
    return cases


def _load(path: Path) -> list[Case]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CASE_FILE_BYTES + 1)
        if re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"format":\s*"plait recording"', data):
            return [Case(name=path.stem, recording=path)]
        if len(data) > MAX_CASE_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_CASE_FILE_BYTES >> 20} MiB. Split it")
        text = decode(data)
        is_json = path.suffix.lower() == ".json"
        fields = json.loads(text, object_pairs_hook=_unique) if is_json else yaml.load(text, _Loader)
        found = _CaseFile.model_validate(fields if isinstance(fields, dict) else {"cases": fields or []})
    except OSError as error:
        raise InvalidArgument(f"The cases in '{path}' can't be read: {error.strerror}.") from None
    except RecursionError:
        raise InvalidArgument(f"The cases in '{path}' can't be read: they are nested too deeply.") from None
    except (ValueError, InvalidArgument, yaml.YAMLError) as error:
        why = explain(error) if isinstance(error, ValidationError) else str(error)
        raise InvalidArgument(f"The cases in '{path}' can't be read: {why.rstrip('.'):.1000}.") from None
    for case in found.cases:
        case.checks = case.checks.over(found.checks)
        if case.recording:
            case.recording = path.parent / case.recording
        case.name = case.name or (case.recording.stem if case.recording else _name_of(case.message or []))
    return found.cases


def _name_of(messages: list[str]) -> str:
    """A case's messages as a name, by which a baseline finds it again wherever it moves in its file."""
    return " ".join("".join(it if it.isprintable() else " " for it in " / ".join(messages)).split())[:80]
