"""The floor on relevance that automatic recall applies, so that small talk recalls nothing.

An entry passes if it shares a word of substance with the message, or is close to it in meaning. Cosines
have no common scale: unrelated texts get 0.05 from one model and 0.75 from another. So an entry's cosine is
compared with the message's cosines to fixed texts, which the same model embeds.
"""

import re

import numpy as np

from plait.memory.backends.base import Floats
from plait.memory.tables.terms import content_terms

# How many standard deviations an entry's cosine must be above those of the unrelated texts.
DEVIATIONS = 2.25

_UNRELATED = (
    "Basalt forms when lava cools quickly.",
    "The treaty was signed by both kingdoms in 1648.",
    "Tighten the flange bolts in a star pattern.",
    "He collects stamps from the former colonies.",
    "The committee postponed its vote on the bylaws.",
    "Every prime above two is odd.",
    "She restores antique clocks.",
    "Moss grows on the north side of the wall.",
    "The warehouse counts its pallets each quarter.",
    "A sonnet has fourteen lines.",
    "Saturn's rings are mostly ice.",
    "The witness declined to testify.",
    "Keeps the spare fuses in a tin.",
    "Copper futures closed slightly lower.",
    "The lighthouse was repainted with stripes.",
    "Octopuses can squeeze through narrow gaps.",
    "The printer's ink dries on coated paper.",
    "Their neighbour once judged a pottery contest.",
    "The bishop moves along diagonals.",
    "Wheat is sown after the field is ploughed.",
    "The cache is cleared when the buffer fills.",
    "Wool shrinks in hot water.",
    "The monks copied manuscripts by candlelight.",
    "Dislikes the smell of fresh tarmac.",
)
_SMALL_TALK = (
    "Hello!",
    "Good morning, good evening.",
    "Hi, how are you?",
    "Thank you very much.",
    "Okay, sure.",
    "Yes, that's right.",
    "No, forget it.",
    "Great, well done!",
    "Haha, that's funny.",
    "I'm sorry.",
    "Wait a moment.",
    "Goodbye, see you soon.",
    "Have a nice day!",
    "Nice weather today.",
)
REFERENCE_TEXTS = (*_UNRELATED, *_SMALL_TALK)

# Greetings, thanks, assent, praise and filler. To share one of these with an entry says nothing.
_FILLER_WORDS = """
    hi hello hey hiya howdy greetings welcome bye goodbye farewell today later soon now again
    thanks thank thx cheers appreciate appreciated please sorry apologies pardon oops worries mind help hope
    ok okay alright right sure yes yeah yep no nope not never maybe fine indeed exactly agreed
    good great nice cool awesome amazing wonderful lovely perfect excellent brilliant best bad well happy glad
    wow oh ah hmm um haha lol fun funny very really much lot just still too quite enough anyway
    go going get got see say saying talk chat tell think know let make makes take sounds looks mean sense wait
    here up out off one thing things something anything nothing everything done
    i'm i've i'll i'd you're you've don't didn't doesn't isn't can't won't
    hola gracias adiós bonjour salut merci hallo danke tschüss ciao grazie olá obrigado obrigada привет спасибо
"""
# In these phrases, words that elsewhere name a topic don't.
_FILLER_PHRASES = r"""
    (good|nice|great|lovely|wonderful|long|happy|your)\s(morning|afternoon|evening|night|day|week|weekend|time)
    | ^(morning|evening|night)(?=\s*([,.!]|$)) | (see|to)\syou(\snext)?\s(tomorrow|tonight|week|time)
    | (a|one)\s(moment|minute|second) | (love|like)\s(it|that|this|you) | (that|it)\sworks
    | happy\s(new\syear|birthday|holidays) | my\s(pleasure|goodness|god)
    | no\sproblem | meet\syou | take\scare | (good|great|nice)\s(job|work)(?=\s*([,.!]|$))
"""
_FILLER = re.compile(
    rf"(?<![\w-])({_FILLER_PHRASES}|{'|'.join(_FILLER_WORDS.split())})(?![\w-])"
    "|你好|谢谢|再见|こんにちは|ありがとう|안녕하세요|감사합니다",
    re.IGNORECASE | re.VERBOSE,
)


def is_only_filler(message: str) -> bool:
    """Whether a message has nothing but filler, emoji and punctuation, so that no search is needed."""
    return not re.search(r"\w", _without_filler(message))


def topic_terms(message: str) -> list[str]:
    """The terms of a message that say what it is about. Emoji and bare symbols don't."""
    return [term for term in content_terms(_without_filler(message)) if re.search(r"\w", term)]


def least_similarity(message: str, to_references: Floats) -> float:
    """The cosine that an entry must exceed, given the message's cosine to each of `REFERENCE_TEXTS`."""
    unrelated, small_talk = np.split(to_references, [len(_UNRELATED)])
    floor = float(unrelated.mean() + DEVIATIONS * unrelated.std())
    # To a model, "What's my address?" sounds more like a greeting than like a note with the address.
    if topic_terms(message) and re.search(r"\b(I|me|my)\b", _without_filler(message), re.IGNORECASE):
        return floor
    return max(floor, float(small_talk.max()))


def _without_filler(message: str) -> str:
    return _FILLER.sub(" ", message.replace("’", "'"))
