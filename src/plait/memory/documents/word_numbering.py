"""Works out the numbers that Word shows before headings, clauses and list items. A file holds only their rules."""

import re
from collections import defaultdict
from xml.etree.ElementTree import Element

_LEVELS = 9
_MAX_LABEL = 100
_MAX_STYLE_DEPTH = 20
_MAX_ROMAN = 3999
_ROMAN = dict(
    zip(
        ("m", "cm", "d", "cd", "c", "xc", "l", "xl", "x", "ix", "v", "iv", "i"),
        (1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1),
        strict=True,
    )
)


class Numbering:
    """Counts through one part's paragraphs. `w` is the prefix of Word's names, its namespace in braces."""

    def __init__(self, w: str, numbering: Element, styles: Element) -> None:
        self._w = w
        self._styles = {style.get(f"{w}styleId"): style for style in styles}
        self._definitions = {
            each.get(f"{w}abstractNumId"): each for each in numbering.findall(f"{w}abstractNum")
        }
        self._lists = {each.get(f"{w}numId"): each for each in numbering.findall(f"{w}num")}
        # Lists with one definition go on from each other's count, unless they give a start of their own.
        self._counts: dict[Element, dict[int, int]] = defaultdict(dict)
        self._started: set[tuple[str | None, int]] = set()

    def label(self, paragraph: Element) -> str | None:
        """The next paragraph's number, such as "4.2" or "(b)". It is `None` for a bullet or plain text."""
        list_id, depth = self._place(paragraph)
        definition = self._definition(list_id)
        if definition is None or (level := self._level(list_id, definition, depth)) is None:
            return None
        counts = self._counts[definition]
        restart = self._value(self._override(list_id, depth), "startOverride")
        if restart is not None and (list_id, depth) not in self._started:
            self._started.add((list_id, depth))
            counts[depth] = _integer(restart)
        else:
            counts[depth] = counts[depth] + 1 if depth in counts else _integer(self._value(level, "start"))
        for deeper in range(depth + 1, _LEVELS):
            if self._value(self._level(list_id, definition, deeper), "lvlRestart") != "0":
                counts.pop(deeper, None)
        if self._value(level, "numFmt") == "bullet":
            return None

        def number(placeholder: re.Match[str]) -> str:
            index = int(placeholder[1]) - 1
            shown = self._level(list_id, definition, index)
            count = counts.setdefault(index, _integer(self._value(shown, "start")))
            is_legal = level.find(f"{self._w}isLgl") is not None
            return _spelled(count, "decimal" if is_legal else self._value(shown, "numFmt") or "decimal")

        return re.sub("%([1-9])", number, (self._value(level, "lvlText") or "")[:_MAX_LABEL])[:_MAX_LABEL]

    def _place(self, paragraph: Element) -> tuple[str | None, int]:
        """A paragraph's list and its depth in it, which it may have from its style or that style's base."""
        owners = [paragraph]
        style = self._styles.get(self._value(paragraph, "pPr", "pStyle") or "")
        while style is not None and len(owners) < _MAX_STYLE_DEPTH:
            owners.append(style)
            style = self._styles.get(self._value(style, "basedOn") or "")
        list_id, depth = (
            next(filter(None, (self._value(owner, "pPr", "numPr", name) for owner in owners)), None)
            for name in ("numId", "ilvl")
        )
        return list_id, _integer(depth)

    def _definition(self, list_id: str | None) -> Element | None:
        found = self._own_definition(list_id)
        if link := self._value(found, "numStyleLink"):
            return self._own_definition(self._value(self._styles.get(link), "pPr", "numPr", "numId"))
        return found

    def _own_definition(self, list_id: str | None) -> Element | None:
        return self._definitions.get(self._value(self._lists.get(list_id or ""), "abstractNumId") or "")

    def _override(self, list_id: str | None, depth: int) -> Element | None:
        return self._at_depth(self._lists[list_id], "lvlOverride", depth)

    def _level(self, list_id: str | None, definition: Element, depth: int) -> Element | None:
        override = self._override(list_id, depth)
        own = None if override is None else override.find(f"{self._w}lvl")
        return self._at_depth(definition, "lvl", depth) if own is None else own

    def _at_depth(self, owner: Element, name: str, depth: int) -> Element | None:
        # Each level has one child, after a few others.
        children = (each for each in owner[: 2 * _LEVELS] if each.tag == self._w + name)
        return next((each for each in children if each.get(f"{self._w}ilvl") == str(depth)), None)

    def _value(self, owner: Element | None, *path: str) -> str | None:
        for name in path:
            owner = None if owner is None else owner.find(self._w + name)
        return None if owner is None else owner.get(f"{self._w}val")


def _integer(text: str | None) -> int:
    return int(text) if text and re.fullmatch("[0-9]{1,9}", text) else 0


def _spelled(number: int, form: str) -> str:
    if form in ("none", "bullet"):
        return ""
    if not (form.endswith(("Letter", "Roman")) and 0 < number <= _MAX_ROMAN):
        return f"{number:02}" if form == "decimalZero" else str(number)
    text = ""
    if form.endswith("Letter"):
        # After z come aa and bb.
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        for letters, value in _ROMAN.items():
            times, number = divmod(number, value)
            text += letters * times
    return text.upper() if form.startswith("upper") else text
