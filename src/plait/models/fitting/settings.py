"""Sampling and thinking settings, translated to those that a model takes."""

from typing import Any

from plait.models.profiles import THINKING_LEVELS, ModelProfile
from plait.types import GenerateContentConfig, ThinkingConfig

_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 32768, "max": 32768}
_LEAST_BUDGET = _BUDGETS["minimal"]


def fit_settings(
    config: GenerateContentConfig, profile: ModelProfile, changes: list[str]
) -> GenerateContentConfig:
    """`config` without what the model refuses.

    Its thinking is then a level (`"none"` is off), a budget of tokens, or the budget -1 for the model's choice.
    """
    if config.thinking_config:
        thinking = _fit_thinking(config.thinking_config, config.max_output_tokens, profile, changes)
        config = config.model_copy(update={"thinking_config": thinking})
    refused: dict[str, str] = {}
    if config.temperature is not None and not profile.temperature_with_top_p:
        refused["top_p"] = " together with temperature"
    if thinks(config, profile):
        refused |= dict.fromkeys(profile.unsupported_while_thinking, " while it thinks")
    refused |= dict.fromkeys(profile.unsupported_settings, "")
    dropped = sorted(name for name in refused if getattr(config, name) not in (None, []))
    changes += [f"it takes no {name}{refused[name]}, so that is left out" for name in dropped]
    return config.model_copy(update=dict.fromkeys(dropped)) if dropped else config


def thinks(config: GenerateContentConfig, profile: ModelProfile) -> bool:
    """Whether the model thinks under these fitted settings."""
    thinking = config.thinking_config
    return thinking.thinking_level != "none" if thinking else profile.thinks_by_default


def _fit_thinking(
    wanted: ThinkingConfig, max_tokens: int | None, profile: ModelProfile, changes: list[str]
) -> ThinkingConfig | None:
    level, budget = (wanted.thinking_level or "").lower(), wanted.thinking_budget
    if budget == 0 or level == "off":
        level, budget = "none", None
    if not (level or budget or wanted.include_thoughts or profile.thinks_by_default):
        return None
    levels = profile.thinking_levels
    takes_levels = levels is None or bool(set(levels) - {"none"})
    fitted: dict[str, Any] = {}
    if level != "none" and profile.thinking_budget and ((budget or 0) > 0 or not takes_levels):
        budget = max(
            budget if budget and budget > 0 else _BUDGETS.get(level, _BUDGETS["medium"]), _LEAST_BUDGET
        )
        if max_tokens and budget >= max_tokens:
            # The budget is spent from the limit, and must leave room for the reply.
            budget = max(max_tokens // 2, _LEAST_BUDGET)
            if budget >= max_tokens:
                changes.append(f"max_output_tokens={max_tokens} leaves it no room to think, so it doesn't")
                return None
            changes.append(f"its thinking budget is lowered to {budget}, to fit max_output_tokens")
        fitted["thinking_budget"] = budget
    elif not (takes_levels or level in (levels or ())):
        changes.append("it takes no thinking_config, so that is left out")
        return None
    elif level or (budget or 0) > 0:
        asked = level or next((it for it in ("low", "medium") if _BUDGETS[it] >= (budget or 0)), "high")
        fitted["thinking_level"] = taken = _nearest(asked, levels)
        if taken != level:
            setting = f"thinking_level={level!r}" if level else "thinking_budget"
            changes.append(f"it takes no {setting}, so it thinks at the level {taken!r}")
    else:
        fitted["thinking_budget"] = -1
    return ThinkingConfig(include_thoughts=wanted.include_thoughts, **fitted)


def _nearest(level: str, levels: tuple[str, ...] | None) -> str:
    """The level among `levels` that is most like `level`. Thinking is never turned off unasked."""
    others = [it for it in levels or () if it in _BUDGETS]
    if level in (levels or ()) or level not in THINKING_LEVELS or not others:
        return level
    return min(others, key=lambda it: abs(THINKING_LEVELS.index(it) - THINKING_LEVELS.index(level)))
