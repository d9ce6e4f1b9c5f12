"""What a function's author wrote for the model: its docstring, and the text in its annotations."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Annotated, Any, get_args, get_origin

from typing_extensions import Doc

from plait.context.callables import underlying

_HEADING = re.compile(r"(Args|Arguments|Attributes|Params|Parameters|Other Parameters):?\s*")
_UNDERLINE = re.compile(r"-+\s*")
# A parameter's first line in the Google and NumPy styles, and in those of Sphinx and Epydoc.
_ENTRY = re.compile(r"\s*(\w+)\s*(?:\(.*?\)\s*)?(?::|$)")
_FIELD = re.compile(r"[:@](?:param|parameter|arg|argument|key|keyword|type)\b[^:]*?(\w+)\s*:")


def read_docstring(
    func: Callable[..., Any], offered: Collection[str], hidden: Collection[str]
) -> tuple[str, dict[str, str]]:
    """Return the function's description, and those of the `offered` parameters by name.

    The description is the whole docstring, less the entries that are returned apart and those of the
    `hidden` parameters. The parser's own would end at the first section.
    """
    import docstring_parser

    text = inspect.cleandoc(_docstring(func))
    described = {
        entry.arg_name: entry.description
        for entry in docstring_parser.parse(text).params
        if entry.description and entry.arg_name in offered
    }
    return _without_entries(text, {*described, *hidden}), described


def annotation_texts(annotation: Any) -> Iterator[str]:
    """Yield the text in `Annotated[T, "text"]` and `Annotated[T, Doc("text")]`, which pydantic ignores."""
    if get_origin(annotation) is Annotated:
        for item in annotation.__metadata__:
            if isinstance(item, str | Doc):
                yield item if isinstance(item, str) else item.documentation
    for inner in get_args(annotation):
        yield from annotation_texts(inner)


def _docstring(func: Callable[..., Any]) -> str:
    if isinstance(func, partial):
        return vars(func).get("__doc__") or _docstring(func.func)
    source = underlying(func)
    if source is func:
        return func.__doc__ or ""
    # A callable object may be described on its class, on `__call__`, or on both.
    texts = (func.__doc__, source.__doc__ if inspect.isfunction(source) else None)
    return "\n\n".join(inspect.cleandoc(text) for text in texts if text)


def _without_entries(text: str, names: set[str]) -> str:
    kept: list[str] = []
    heading: int | None = None
    removed_indent: int | None = None
    for line in text.splitlines():
        indent = len(line) - len(line.lstrip())
        if removed_indent is not None and (indent > removed_indent or not line.strip()):
            kept += [] if line.strip() else [""]
            continue
        removed_indent = None
        field, entry = _FIELD.match(line), _ENTRY.match(line)
        if _HEADING.fullmatch(line):
            heading = len(kept)
        elif (field and field[1] in names) or (heading is not None and entry and entry[1] in names):
            removed_indent = indent
            # The name may come again, under "Returns" or in an example.
            names = names - {entry[1]} if entry else names
            continue
        kept.append(line)
    if heading is not None:
        body = heading + 1 + bool(kept[heading + 1 :] and _UNDERLINE.fullmatch(kept[heading + 1]))
        if not "".join(kept[body : body + 1]).strip():
            del kept[heading:body]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip()
