"""Decides which of a model's facts are stored. It calls nothing, so a replay decides the same."""

import re
from collections.abc import Sequence

from plait.agents.learning import wording
from plait.agents.learning.prompt import Proposal
from plait.memory.checks import UNSTORABLE
from plait.memory.credentials import find_credential
from plait.memory.learned import Fact, Note

MAX_FACT = 500
MAX_QUOTE = 1000


class _Dropped(Exception):
    """Says why a fact is not stored."""


def check_facts(
    proposals: Sequence[Proposal], message: str, notes: Sequence[Note]
) -> tuple[list[Fact], list[str]]:
    """The facts to store, and the reason for each that is dropped."""
    said, facts, reasons = wording.plain(message), dict[object, Fact](), []
    for proposal in proposals:
        try:
            fact = _checked(proposal, said, notes)
            facts.setdefault(wording.gist(fact["text"]), fact)
        except _Dropped as reason:
            reasons.append(str(reason))
    return list(facts.values()), reasons


def _checked(proposal: Proposal, said: str, notes: Sequence[Note]) -> Fact:
    text, quote = proposal.fact.strip(), proposal.quote.strip()
    if len(text) > MAX_FACT or len(quote) > MAX_QUOTE:
        raise _Dropped("It is too long.")
    if any(UNSTORABLE.search(each) or find_credential(each) for each in (text, quote)):
        raise _Dropped("It holds a credential, or characters that are not text.")
    if proposal.replaces is not None and not 1 <= proposal.replaces <= len(notes):
        raise _Dropped("It replaces a note that was not shown.")
    fact, (start, end) = wording.plain(text), _find(quote, said)
    # A quote may leave out the "don't" or the "my sister" before it.
    context = [said[first:last] for first, last in wording.clauses(said) if first < end and last > start]
    if wording.asks_to_forget(said, _bearing_on(fact, context)):
        raise _Dropped("The user asked to forget it.")
    replaced = notes[proposal.replaces - 1] if proposal.replaces else None
    if replaced and not _may_replace(fact, " ".join(context), wording.plain(replaced["text"])):
        replaced = None
    _check_support(fact, said[start:end], wording.plain(replaced["text"]) if replaced else "")
    for first, last in wording.clauses(fact):
        _check_sense(fact[first:last], fact, context, said[:start])
    same = next((note for note in notes if wording.gist(note["text"]) == wording.gist(fact)), None)
    if replaced and replaced.get("is_newer") and not same:
        raise _Dropped("The note that it replaces is newer than the message.")
    return Fact(text=same["text"] if same else text, quote=_trimmed(quote, fact), note=same or replaced)


def _bearing_on(fact: str, clauses: Sequence[str]) -> list[str]:
    own = set(wording.words(fact))
    return [clause for clause in clauses if not own.isdisjoint(wording.words(wording.plain(clause)))]


def _trimmed(quote: str, fact: str) -> str:
    """The quote without its clauses about other things. It is stored with the fact, and may be shared with it."""
    clauses = [quote[first:last] for first, last in wording.clauses(quote)]
    kept = _bearing_on(fact, clauses)
    return " … ".join(kept)[:MAX_QUOTE] if 0 < len(kept) < len(clauses) else quote


def _find(quote: str, said: str) -> tuple[int, int]:
    """Where the quote is in the message, as whole words. Case, spacing and a closing full stop may differ."""
    pattern = r"\s".join(map(re.escape, wording.plain(quote).rstrip(".!").split()))
    inside_a_word = r"(?<=[a-z0-9])[a-z0-9]"
    found = pattern and re.search(f"(?!{inside_a_word}){pattern}(?!{inside_a_word})", said, re.IGNORECASE)
    if not found:
        raise _Dropped("Its quote is not in the user's message.")
    return found.span()


def _may_replace(fact: str, context: str, note: str) -> bool:
    """A weak model replaces notes at random. A fact with no tie to the note is added beside it."""
    return wording.tells_of_change(context) or not set(wording.words(note)).isdisjoint(wording.words(fact))


def _check_support(fact: str, quote: str, note: str) -> None:
    exact = wording.names_and_numbers(fact)
    if not exact <= wording.terms(quote) | wording.terms(note):
        raise _Dropped("It has a name or number that is not in its quote.")
    claims, quoted = wording.claims(fact), set(wording.words(quote))
    borne_out, added = len(claims & quoted), len(claims - quoted - set(wording.words(note)))
    # A name or number that was checked counts for more than another word.
    if not borne_out or borne_out + bool(exact & wording.terms(quote)) <= added:
        raise _Dropped("Its quote does not support it.")


def _check_sense(part: str, fact: str, context: Sequence[str], before: str) -> None:
    """Compare one clause of a fact with the clauses of the message that share the most words with it."""
    own = set(wording.words(part))
    shared = {clause: len(own.intersection(wording.words(clause))) for clause in context}
    most = max(shared.values(), default=0)
    for clause in (clause for clause, count in shared.items() if count == most > 0):
        if not wording.is_asserted(clause):
            raise _Dropped("The user asked or supposed it.")
        if wording.is_task(clause, before) or wording.only_reports(fact, clause):
            raise _Dropped("It is a task or a remark, and tells nothing about the user.")
        if wording.negations(clause) != wording.negations(part):
            raise _Dropped("The user said the opposite.")
        if wording.other_subject(clause) and not wording.is_about_other(fact):
            raise _Dropped("The user said it of someone else.")
