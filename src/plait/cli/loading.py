"""Loading what the user wrote: `.env`, and the agent that `FILE[:NAME]` names with its options."""

import ast
import asyncio
import importlib
import inspect
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

from plait.cli.agent_file import AgentFile
from plait.cli.failures import place
from plait.cli.output import note
from plait.errors import InvalidArgument, describe, suggest

if TYPE_CHECKING:
    from plait.agents import BaseAgent
    from plait.runners import RunnerOptions

DEFAULT_NAME = "root_agent"
OPTIONS_NAME = "runner_options"
JUDGE_NAME = "judge_model"
FRONT_END_NAME = "front_end"
_FILE_IN_FOLDER = "agent.py"


def load_env() -> None:
    """Add the variables of `.env` in the working directory to the environment, where it lacks them."""
    if Path(".env").exists():
        from plait.models.default import read_env_file

        for name, value in read_env_file().items():
            try:
                os.environ.setdefault(name, value)
            except ValueError as error:
                raise InvalidArgument(f"{name!r} in .env can't be put in the environment: {error}.") from None


def load_agent(target: str) -> "BaseAgent":
    """The agent that `FILE[:NAME]` names. Call this outside an event loop."""
    return load_agent_file(target).agent


def load_agent_file(target: str) -> AgentFile:
    """Like `load_agent`, with the file's `runner_options`."""
    file, name = split_target(target)
    folder = Path.cwd()
    try:
        module = _import(file.resolve())
    except (Exception, SystemExit) as error:
        raise _failed(f"{file} could not be imported", error) from error

    from plait.agents import BaseAgent

    if not hasattr(module, name):
        agents = [f"{file}:{key}" for key, value in vars(module).items() if isinstance(value, BaseAgent)]
        advice = f"Its agents: {', '.join(agents)}" if agents else f"Assign an agent to {name} in it."
        raise InvalidArgument(f"{file} has no {name!r}. {advice}")
    found = getattr(module, name)
    if callable(found) and not isinstance(found, BaseAgent):
        name = f"{name}()"
        try:
            found = found()
            found = asyncio.run(found) if inspect.iscoroutine(found) else found
        except (Exception, SystemExit) as error:
            raise _failed(f"{name} in {file} failed", error) from error
    if not isinstance(found, BaseAgent):
        raise InvalidArgument(
            f"{name} in {file} is of type {type(found).__name__}, not an agent. "
            "A graph becomes one with GraphAgent(name, graph=graph.compile())."
        )
    if Path.cwd() != folder:
        note(
            f"{file} changed the working folder, so relative database paths start at {Path.cwd()}.", "yellow"
        )
    options = _checked_options(getattr(module, OPTIONS_NAME, {}), file)
    return AgentFile(found, options, getattr(module, JUDGE_NAME, None), getattr(module, FRONT_END_NAME, None))


def _checked_options(given: object, file: Path) -> "RunnerOptions":
    """`Runner` checks the values."""
    from plait.runners import RunnerOptions

    if not isinstance(given, dict):
        raise InvalidArgument(
            f"{OPTIONS_NAME} in {file} is of type {type(given).__name__}. Make it with "
            "plait.runners.RunnerOptions(...)."
        )
    for name in given:
        if name not in (known := RunnerOptions.__annotations__):
            raise InvalidArgument(
                f"{OPTIONS_NAME} in {file} has {name!r}, which is no option. {suggest(str(name), known)}"
            )
    return cast(RunnerOptions, given)


def split_target(target: str) -> tuple[Path, str]:
    """The file and the name in `FILE[:NAME]`."""
    path, _, name = target.rpartition(":")
    if not path or not name.isidentifier() or os.path.exists(target):
        path, name = target, DEFAULT_NAME
    # Unlike Path's methods, these don't raise for a name that is too long or an unknown `~user`.
    file = Path(os.path.expanduser(path))
    file = file / _FILE_IN_FOLDER if os.path.isdir(file) else file
    if not os.path.isfile(file):
        raise InvalidArgument(
            f"There is no file '{file}'. Give a Python file, as in agent.py:{DEFAULT_NAME}."
        )
    return file, name


def _failed(what: str, error: BaseException) -> InvalidArgument:
    where = f" ({found})" if (found := place(error)) else ""
    why = f"{type(error).__name__}: {error.msg}" if isinstance(error, SyntaxError) else describe(error)
    return InvalidArgument(f"{what}{where}: {why}")


def _import(file: Path) -> ModuleType:
    """Import a file under the same name from any folder: stored state names its classes by their module."""
    path = file.parent if file.name == "__init__.py" else file
    depth = 0 if path.is_dir() else _relative_depth(file)
    # From the outermost package down to the file.
    chain = [path]
    while (folder := chain[0].parent).name and (len(chain) <= depth or (folder / "__init__.py").is_file()):
        chain.insert(0, folder)
    sys.path.insert(0, str(chain[0].parent))
    if chain[0] != file:
        # Last, lest a package's own types.py or email.py hide Python's.
        sys.path.append(str(file.parent))
    importlib.invalidate_caches()
    module = None
    for path in chain:
        name = (path.name if path.is_dir() else path.stem).replace(".", "_")
        module = _load(f"{module.__name__}.{name}" if module else name, path)
    assert module is not None
    return module


def _relative_depth(file: Path) -> int:
    """How many packages must be around a file for its relative imports, with or without `__init__.py`."""
    tree = ast.parse(file.read_bytes(), str(file))
    return max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)


def _load(name: str, path: Path) -> ModuleType:
    source = path / "__init__.py" if path.is_dir() else path
    if known := sys.modules.get(name):
        if known.__dict__.get("__file__") == str(source) or str(path) in known.__dict__.get("__path__", ()):
            return known
        return _load(f"{name}_", path)
    if name in sys.stdlib_module_names:
        return _load(f"{name}_", path)
    if source.is_file():
        spec = spec_from_file_location(name, source, loader=SourceFileLoader(name, str(source)))
        assert spec is not None
    else:
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = [str(path)]
    module = sys.modules[name] = module_from_spec(spec)
    if source.is_file() and spec.loader:
        spec.loader.exec_module(module)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module
