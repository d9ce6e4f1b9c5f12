import re
from pathlib import Path

from plait.cli import command

MANUAL = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")
OPTION = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
COMMAND = r"(plait(?: [a-z][a-z-]*(?![\w.]))+)"


def commands(node, name="plait"):
    options = {flag for it in node.params for flag in (*it.opts, *it.secondary_opts) if flag.startswith("--")}
    found = {name: None if hasattr(node, "commands") else options - {"--verbose"}}
    for child_name, child in getattr(node, "commands", {}).items():
        found |= commands(child, f"{name} {child_name}")
    return found


def test_table_has_exactly_the_commands_and_options_that_there_are():
    rows = re.findall(rf"^\| `{COMMAND}.*?` \|(.*)", MANUAL.partition("## All commands")[2], re.MULTILINE)
    listed = {name: set(OPTION.findall(options)) for name, options in rows}
    assert listed == {name: options for name, options in commands(command()).items() if options is not None}


def test_text_names_no_command_or_option_that_is_not_there():
    real = commands(command())
    assert set(re.findall(rf"`{COMMAND}", MANUAL)) <= real.keys()
    known = {"--help", "--verbose", "--version"}.union(*filter(None, real.values()))
    assert set(OPTION.findall(MANUAL)) == known
