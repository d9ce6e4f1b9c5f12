import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.agents.learning.checks import check_facts
from plait.agents.learning.prompt import Proposal


def check(message, fact, quote=None, replaces=None, notes=()):
    shown = [{"id": str(n), "text": text} for n, text in enumerate(notes, 1)]
    return check_facts([Proposal(fact, message if quote is None else quote, replaces)], message, shown)


@pytest.mark.parametrize(
    ("message", "fact", "quote"),
    [
        ("I moved to Lisbon last year.", "The user lives in Lisbon.", "I moved to Lisbon"),
        ("i live in lisbon", "Lives in Lisbon", "I live in Lisbon."),
        ("I’m  allergic to peanuts!", "The user has a peanut allergy.", "I'm allergic to peanuts"),
        ("I have two children.", "The user has 2 children.", None),
        ("My budget is 1,500 euros.", "The user's budget is 1500 euros.", None),
        ("I bought a Volvo.", "The user drives a Volvo.", None),
        ("My name is Ann.", "The user is called Ann.", None),
        ("I love tea.", "The user's favourite drink is tea.", None),
        ("I don't eat meat, fish or eggs.", "The user does not eat meat, fish or eggs.", None),
        ("No, I live in Rome, not Paris.", "The user lives in Rome.", None),
        ("I don't live in Paris any more, I live in Rome.", "The user lives in Rome.", None),
        ("Can you find a café, since I'm vegan?", "The user is vegan.", "I'm vegan"),
        ("My sister lives in Oslo.", "The user's sister lives in Oslo.", None),
        ("My wife and I live in Oslo.", "The user lives in Oslo.", None),
        ("I live in Oslo with my wife.", "The user lives in Oslo.", None),
        ("I write C++ at work.", "The user writes C++.", None),
        ("Don't forget that I'm vegan.", "The user is vegan.", "I'm vegan"),
        ("Forget Paris, I live in Rome now.", "The user lives in Rome.", None),
        ("I never save money.", "The user never saves money.", None),
        ("I don't avoid fish any more.", "The user no longer avoids fish.", None),
        ("Give me a recipe, I'm vegan.", "The user is vegan.", "I'm vegan"),
        ("I translate novels.", "The user translates novels.", None),
        ("Ich wohne in Köln.", "Der Nutzer wohnt in Köln.", None),
        ("你好，我住在北京。", "用户住在北京。", "我住在北京"),
    ],
)
def test_fact_that_its_quote_supports_is_kept(message, fact, quote):
    facts, reasons = check(message, fact, quote)
    assert ([each["text"] for each in facts], reasons) == ([fact], [])


@pytest.mark.parametrize(
    ("message", "fact", "quote", "reason"),
    [
        ("Hello!", "The user lives in Lisbon.", "I live in Lisbon", "not in the user's message"),
        ("Hello!", "The user lives in Lisbon.", " ", "not in the user's message"),
        ("I like categories.", "The user likes a cat.", "I like cat", "not in the user's message"),
        ("Hello there!", "The user is vegetarian.", None, "does not support"),
        ("I like coffee.", "The user likes tea.", None, "does not support"),
        ("I like peanuts.", "The user is allergic to peanuts.", None, "does not support"),
        ("I live in Rome.", "the user lives in paris", None, "does not support"),
        ("I live in Rome.", "", None, "does not support"),
        ("I live in Rome.", "The user lives in Rome, Georgia.", None, "name or number"),
        ("My brother plays chess.", "Bob plays chess.", None, "name or number"),
        ("I have 12 chickens.", "The user has 2 chickens.", None, "name or number"),
        ("I have two chickens.", "The user has three chickens.", None, "name or number"),
        ("I write C at work.", "The user writes C++ at work.", None, "name or number"),
        ("I don't like cats.", "The user likes cats.", "like cats", "opposite"),
        ("I like cats.", "The user does not like cats.", None, "opposite"),
        ("I live in Rome, not Paris.", "The user lives in Paris.", None, "opposite"),
        ("I used to live in Paris.", "The user lives in Paris.", None, "opposite"),
        ("I don't hate cats.", "The user hates cats.", None, "opposite"),
        ("I never quit smoking.", "The user quit smoking.", None, "opposite"),
        ("I stopped avoiding fish.", "The user avoids fish.", None, "opposite"),
        ("Forget that I live in Rome.", "The user lives in Rome.", "I live in Rome", "asked to forget"),
        ("Can you delete the note that I live in Rome?", "The user lives in Rome.", None, "asked to forget"),
        ("I live in Rome. Please forget that.", "The user lives in Rome.", "I live in Rome", "to forget"),
        ("Don't remember this, but I have asthma.", "The user has asthma.", "I have asthma", "to forget"),
        ("Off the record, I have asthma.", "The user has asthma.", "I have asthma", "asked to forget"),
        ("I have cats.", "The user has s\u0131x dogs.", None, "does not support"),
        ("My sister lives in Oslo.", "The user lives in Oslo.", "lives in Oslo", "someone else"),
        ("Is Oslo a good place to live?", "The user lives in Oslo.", None, "asked or supposed"),
        ("If I lived in Oslo I would ski.", "The user lives in Oslo.", None, "asked or supposed"),
        ("Draft a letter about a leaking roof.", "The user has a leaking roof.", None, "a task"),
        ("Can you proofread this: I own a bakery.", "The user owns a bakery.", "I own a bakery", "a task"),
        ('Please rephrase "I own a bakery".', "The user owns a bakery.", "I own a bakery", "a task"),
        ("Nice weather today.", "The user says the weather is nice today.", None, "a remark"),
        ("My key is AKIA" + "Q7X2" * 4, "The user's key is AKIA" + "Q7X2" * 4, None, "credential"),
        ("I like tea.", "The user likes tea. " * 50, None, "too long"),
    ],
)
def test_fact_is_dropped_with_its_reason(message, fact, quote, reason):
    facts, [given] = check(message, fact, quote)
    assert not facts
    assert reason in given


def test_name_may_come_only_from_the_note_that_is_replaced():
    notes, fact = ["The user's dog Rex is 3.", "The user drinks tea."], "The user's dog Rex is 4."
    [kept], _ = check("My dog turned 4.", fact, replaces=1, notes=notes)
    assert kept["note"]["text"] == notes[0]
    for replaces in (None, 2, 0, 3, -1):
        assert check("My dog turned 4.", fact, replaces=replaces, notes=notes)[0] == []


def test_fact_with_no_tie_to_a_note_does_not_replace_it():
    [kept], _ = check("I have a cat.", "The user has a cat.", replaces=1, notes=["The user lives in Rome."])
    assert kept["note"] is None


@pytest.mark.parametrize(
    ("note", "is_repeat"),
    [
        ("prefers tea to coffee", True),
        ("Prefers coffee to tea.", False),
        ("Doesn't prefer tea to coffee.", False),
    ],
)
def test_only_the_same_words_in_the_same_order_are_a_repeat(note, is_repeat):
    [kept], _ = check("I prefer tea to coffee.", "The user prefers tea to coffee.", notes=[note])
    assert (kept["text"] == note) is is_repeat


@pytest.mark.parametrize(
    ("note", "message", "fact"),
    [
        ("The user avoids fish.", "I don't avoid fish any more.", "The user does not avoid fish any more."),
        ("The user works at Acme.", "I worked at Acme, until May.", "The user worked at Acme."),
    ],
)
def test_correction_in_a_notes_own_words_is_no_repeat(note, message, fact):
    [kept], _ = check(message, fact, replaces=1, notes=[note])
    assert (kept["text"], kept["note"]["text"]) == (fact, note)


@pytest.mark.parametrize(
    ("message", "quote"),
    [
        ("I have asthma, and I live in Rome. My door code is 4471.", "I live in Rome."),
        ("I moved to Rome. I have asthma. I live there now.", "I moved to Rome. … I live there now."),
    ],
)
def test_quote_is_stored_without_what_it_says_of_other_things(message, quote):
    [kept], _ = check(message, "The user lives in Rome.")
    assert kept["quote"] == quote


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text(), st.text(), st.text(), st.none() | st.integers(-1, 2))
def test_any_text_is_either_kept_or_dropped(before, quote, fact, replaces):
    facts, reasons = check(f"{before} {quote}", f"{fact} {quote}", quote, replaces, [before])
    assert len(facts) + len(reasons) == 1
