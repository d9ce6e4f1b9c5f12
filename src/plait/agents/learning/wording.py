"""What the checks of a fact know of language. The lists are English: in other languages fewer checks apply."""

import re
import unicodedata
from collections.abc import Sequence

from plait.memory.tables.terms import content_terms, document_terms


def _any_of(words: str) -> re.Pattern[str]:
    """A pattern for whole words. In `words`, an underscore stands for a space."""
    return re.compile(rf"\b(?:{'|'.join(words.split()).replace('_', ' ')})\b", re.IGNORECASE)


# How a fact names the person whom it is about.
_USER = re.compile(
    r"\b(?:(?:the|der|die|des|el|la|o|a)\s|l')?"
    r"(?:user|customer|(?:be)?nutzer(?:in|s)?|usu[aá]ri[oa]|utilisat(?:eur|rice)|utente|пользовател\w+)\b(?:'s)?"
    "|用户|ユーザー[はの]?|사용자[는의]?",
    re.IGNORECASE,
)
_NEGATION = _any_of(r"""
    not no never neither nor none cannot \w+n't dont doesnt cant without quits? stopped (?:gave|given)_up used_to
    dislikes? hates? avoids? nicht keine?[nr]? nunca pas jamais не
""")
_TWO_NEGATIONS = re.compile(
    rf"{_NEGATION.pattern}\s(?:(?:longer|really|actually|even|ever|yet)\s)*"
    r"(?:hat(?:e[sd]?|ing)|dislik\w+|avoid\w*|quit(?:s|ting)?|stop(?:s|ped)?|(?:gave|given?)\sup)\b",
    re.IGNORECASE,
)
_REMINDER = re.compile(r"\b(?:don'?t|do not|never) forget\b", re.IGNORECASE)
_FORGET = r"""(?:^|[,.;:!?]\s|\b(?:please|you|you\sto|just|now|and|but|so)\s)
    (?:forget|delete|erase|remove|(?:don'?t|do\snot|never|not)\s(?:remember|store|save|keep|record|note))\b"""
_FORGET_CLAUSE = re.compile(_FORGET, re.IGNORECASE | re.VERBOSE)
_FORGET_MESSAGE = re.compile(
    rf"""\boff\sthe\srecord\b | {_FORGET}\s(?:(?:about|all|any|of)\s)*
    (?:(?:this|that|it)(?=\s*(?:[^\w\s]|$|but\b|please\b|(?:from|in)\s(?:your\s)?memory))
       | everything | anything | what\sI\b | the\sfollowing)""",
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)
_FILLER = _any_of(
    "now currently still also really very just actually any_?more longer always usually i'm i've"
)
# Words with which a fact rephrases its quote: "lives in" for "moved to", "is called" for "my name is".
_LINKING = _any_of("""
    lives? living resides? based located home city address works? working job employer employed profession
    likes? loves? enjoys? prefers? preferred preference favou?rite wants? owns? uses? pet
    name named called goes age aged years? old drinks? food colou?r sport hobby language
""")
_CHANGE = _any_of("""
    now any_?more longer moved? switched changed? actually instead new left joined started became again sold
    correction wrong meant these_days
""")
_RELATION = r"""(?:(?:step|grand)?(?:mother|father|mum|mom|dad|parent|son|daughter|child|children|kid)|grandma|grandpa
    |sister|brother|wife|husband|partner|(?:girl|boy)?friend|aunt|uncle|cousin|niece|nephew|neighbou?r|(?:room|flat)mate
    |boss|manager|colleague|co-?worker|client|teacher|doctor|landlord|dog|cat)s?"""
_OTHER_PERSON = re.compile(
    rf"\b(?:my|our|a)\s(?:\w+\s)?({_RELATION})\b|^\W*(he|she|they|his|her|their)\b",
    re.IGNORECASE | re.VERBOSE,
)
_SELF = _any_of("i we me us")
_UNASSERTED = re.compile(
    r"\W*(?:(?:what\s)?if|suppose|imagine|pretend|maybe|perhaps|i\s(?:wish|wonder|might))\b"
    r"|\W*(?:wh(?:at|o|ere|en|y|ich)|how|is|are|am|was|do|does|did|can|could|should|would|will|have)\b.*\?",
    re.IGNORECASE,
)
_REWORK = r"(?:translate|rewrite|rephrase|proofread|summari[sz]e)\b"
_TASK = re.compile(
    rf"\W*(?:please\s)?(?:{_REWORK}|(?:write|draft|compose|generate|tell|give|show)\s(?:me\s|us\s)?(?:an?|some)\b)",
    re.IGNORECASE,
)
_TEXT_TO_REWORK = re.compile(rf"\b{_REWORK}[^.!?:\n]{{0,100}}:", re.IGNORECASE)
_SPEAKER = _any_of("i we me us my our")
_REPORT = re.compile(r"\W*(?:says|said|asks|asked|greets|thanks)\b", re.IGNORECASE)
_OPENING = r"(?:i|we|my|our|it|he|she|they|please|not|can|could|what|which|how)\b"
_CLAUSE_END = re.compile(
    rf"""(?<=[.!?;])\s+ | (?<=[。！？]) | \s*\n\s* | ,?\s+but\s+ | (?<=^no),\s
    | (?:[,:]|\s[-–—]|,?\s(?:and|so|because|since|as|though))\s+(?={_OPENING})""",
    re.IGNORECASE | re.VERBOSE,
)
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_NUMBER_WORD = _any_of(f"(?a:{'|'.join(_NUMBER_WORDS)})")
_QUOTE_MARKS = str.maketrans("‘’“”", "''\"\"")
# So that "allergic" matches "allergy", whose stems differ.
_STEM_LETTERS = 6


def plain(text: str) -> str:
    """The text with one form of each letter, quotation mark and space."""
    lines = unicodedata.normalize("NFKC", text).translate(_QUOTE_MARKS).splitlines()
    return "\n".join(" ".join(line.split()) for line in lines if line.strip())


def clauses(text: str) -> list[tuple[int, int]]:
    """Where each clause of a text starts and ends."""
    edges = [0, *(edge for match in _CLAUSE_END.finditer(text) for edge in match.span()), len(text)]
    return [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]


def words(text: str) -> list[str]:
    """The stems of a text's words of substance, in order."""
    for pattern in (_USER, _NEGATION, _FILLER):
        text = pattern.sub(" ", text)
    return [term[:_STEM_LETTERS] if term.isalpha() else term for term in content_terms(_in_digits(text))]


def gist(text: str) -> tuple[object, ...]:
    """The same for two texts that differ only in case, punctuation, plurals, articles and filler."""
    rest = _FILLER.sub(" ", _USER.sub(" ", plain(text)))
    rest = re.sub(r"\b(?:an?|the|do|does|not)\b|\bdo(?:es)?n't", " ", rest, flags=re.IGNORECASE)
    # "Worked" has the stem of "works", and may be its correction.
    past = tuple(re.findall(r"\w+ed\b", rest.casefold()))
    return negations(plain(text)), past, *document_terms(rest)


def claims(fact: str) -> set[str]:
    """The words of a fact that its quote must bear out."""
    return set(words(_LINKING.sub(" ", fact))) or set(words(fact))


def names_and_numbers(fact: str) -> set[str]:
    """The search terms of a fact's capitalised words, its addresses and its numbers."""
    text = _USER.sub("the", fact)
    # A first word that looks like a verb, as in "Likes tea", is no name.
    text = re.sub(r"^(?:\w+(?:s|ed|ic|an)\b(?!'s| is| has| was)|Not?\b|Never\b|Doesn't|Can't)", "", text)
    names = [word for word in re.findall(r"\w[\w.@+#'-]*", text) if word != word.lower() or "@" in word]
    return set(content_terms(" ".join(names))) | _numbers(fact)


def terms(text: str) -> set[str]:
    """All that `names_and_numbers` could find in a text, whatever its case."""
    return set(document_terms(text)) | _numbers(text)


def negations(clause: str) -> int:
    """0 for "eats fish", 1 for "doesn't eat fish" or "avoids fish", and 2 for "doesn't avoid fish"."""
    clause = _REMINDER.sub("", clause)
    return 2 if _TWO_NEGATIONS.search(clause) else int(_NEGATION.search(clause) is not None)


def asks_to_forget(message: str, context: Sequence[str]) -> bool:
    """Whether the user asks not to keep a whole message, or what one of the clauses in `context` says."""
    return bool(_FORGET_MESSAGE.search(message) or any(map(_FORGET_CLAUSE.search, context)))


def is_asserted(clause: str) -> bool:
    """Whether a clause states something, and is no question, wish or supposition."""
    return _UNASSERTED.match(clause) is None


def is_task(clause: str, before: str) -> bool:
    """Whether a clause asks for a text, or is a text to work on. `before` is the message up to the quote."""
    return bool(_TASK.match(clause) or _TEXT_TO_REWORK.search(before))


def only_reports(fact: str, clause: str) -> bool:
    """Whether a fact tells what the user said, in a clause that is not about them."""
    return bool(_REPORT.match(_USER.sub(" ", fact))) and not _SPEAKER.search(clause)


def tells_of_change(text: str) -> bool:
    return _CHANGE.search(text) is not None or negations(text) > 0


def other_subject(clause: str) -> str | None:
    """The relation or pronoun that a clause is about, if that is not the speaker."""
    match = _OTHER_PERSON.search(clause)
    return None if match is None or _SELF.search(clause[: match.start()]) else match[1] or match[2]


def is_about_other(fact: str) -> bool:
    """Whether a fact mentions someone besides the user, or has a subject other than the user."""
    mention = re.search(rf"\b{_RELATION}\b", fact, re.IGNORECASE | re.VERBOSE)
    return bool(mention or re.match(r"(?!The\b)[A-Z]\w+(?<!s)\b", _USER.sub("the", fact)))


def _numbers(text: str) -> set[str]:
    return {number.replace(",", "") for number in re.findall(r"\d+(?:\.\d+|(?:,\d{3})+)?", _in_digits(text))}


def _in_digits(text: str) -> str:
    return _NUMBER_WORD.sub(lambda word: str(_NUMBER_WORDS.index(word[0].casefold())), text)
