"""How many of the facts that learning stores are true, and how many of the true ones it stores.

    python benchmarks/memory_learning.py --replies replies.json [--model NAME] [--threads N] [--show]

The messages in memory_learning.json were written and labelled by a model. Each has the notes that are shown with
it, and its lasting facts. A stored fact is true if it matches one of those: it has the pattern `says`, names the
person in `about` if there is one, and is `negative` or not. Any other is false, also a remark that won't last.

The model is asked once for each message, and its replies are scored with and without the checks. They are kept in
`--replies`, so a run that was stopped goes on from there.
"""

import argparse
import asyncio
import json
import random
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from plait.agents.learning.checks import check_facts
from plait.agents.learning.prompt import proposals_in, request_for
from plait.errors import OutputError
from plait.models import LocalModel
from plait.types import GenerateContentConfig

MESSAGES = json.loads(Path(__file__).with_suffix(".json").read_text("utf-8"))
# Ends a small model that repeats itself. Three facts take about a hundred tokens.
CONFIG = GenerateContentConfig(max_output_tokens=128)
NEGATIVE = r"\b(not|no|never|cannot|dislikes|hates|quit|stopped|avoids|intolerant)\b|n't"


async def ask(name, threads, path):
    replies = json.loads(path.read_text("utf-8")) if path.exists() else {}
    model = LocalModel(name, context_size=1024, threads=threads)
    try:
        # Shuffled, so that a part of a run has every kind of message.
        for row in random.Random(0).sample(MESSAGES, len(MESSAGES)):
            if row["message"] not in replies:
                request = replace(request_for(row["message"], row.get("notes", [])), config=CONFIG)
                *_, last = [response async for response in model.generate(request)]
                replies[row["message"]] = [last.content.get_text(), last.finish_reason == "max_tokens"]
                path.write_text(json.dumps(replies, indent=1), "utf-8")
    finally:
        await model.close()
    return replies


def stored(row, reply, checked):
    """Each fact that would be written, with the number of the note that it replaces."""
    notes = row.get("notes", [])
    try:
        proposals = proposals_in(*reply)
    except OutputError:
        return {}
    if checked:
        shown = [{"id": str(number), "text": text} for number, text in enumerate(notes, 1)]
        facts, _ = check_facts(proposals, row["message"], shown)
        found = {fact["text"]: fact["note"] and int(fact["note"]["id"]) for fact in facts}
    else:
        found = {
            it.fact: it.replaces if it.replaces in range(1, len(notes) + 1) else None for it in proposals
        }
    # A note's own text is a repeat, which the store never keeps twice.
    return {text: number for text, number in found.items() if text not in notes}


def matches(text, label):
    has = [
        bool(re.search(pattern, text, re.I)) for pattern in (label["says"], label.get("about", ""), NEGATIVE)
    ]
    return has == [True, True, label.get("negative", False)]


def score(replies, checked, show):
    counts = Counter()
    for row in MESSAGES:
        facts = stored(row, replies[row["message"]], checked)
        for text, replaces in facts.items():
            is_true = any(matches(text, label) for label in row["facts"])
            counts.update(stored=1, true=is_true, lost=bool(replaces and replaces != row.get("replaces")))
            if show:
                print(f"  {is_true!s:5} {row['message']!r} -> {text!r}, replacing {replaces}")
        counts["labelled"] += len(row["facts"])
        counts["found"] += sum(any(matches(text, label) for text in facts) for label in row["facts"])
        counts["outdated"] += "replaces" in row
        counts["replaced"] += row.get("replaces", 0) in facts.values()
    report = (
        "{true} of {stored} stored facts are true; {found} of {labelled} true facts are stored; "
        "{replaced} of {outdated} outdated notes are replaced, and {lost} others"
    )
    print("With" if checked else "Without", "the checks:", report.format_map(counts))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--replies", type=Path, required=True, help="a JSON file, one for each model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--show", action="store_true", help="print each stored fact")
    options = parser.parse_args()
    replies = asyncio.run(ask(options.model, options.threads, options.replies))
    for checked in (False, True):
        score(replies, checked, options.show)


if __name__ == "__main__":
    main()
