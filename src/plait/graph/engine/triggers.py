"""The channels that make nodes run next: checking them against a changed graph, and changing them in a fork."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from langgraph.constants import START
from langgraph.types import Send

from plait.graph.engine.checkpoints import Checkpoints
from plait.graph.plan import GraphChanged, Plan
from plait.graph.routing import Target
from plait.sessions.codec import Codec
from plait.sessions.head import is_state_key
from plait.sessions.records import JOIN, SENDS, TRIGGER, Record


def check_triggers(
    plan: Plan, channels: Collection[str], record: Record, codec: Codec, decoded: Mapping[str, Any]
) -> None:
    """Raise `GraphChanged` if a checkpoint waits on something that the graph, with these `channels`, lacks.

    `decoded` has those of the checkpoint's values that are at hand.
    """
    nodes = plan.nodes
    for channel, tree in record["values"].items():
        if is_state_key(channel) or (channel.startswith("__") and channel != SENDS):
            continue
        value: Any = decoded[channel] if channel in decoded else codec.decode(tree)
        if channel == SENDS:
            for node in dict.fromkeys(send.node for send in value):
                plan.stopped_at(node)
            continue
        # A deferred node's trigger is a pair of its value and whether the other branches have ended.
        deferred, name = isinstance(value, tuple), _target(channel)
        if channel.startswith(JOIN) and not (value[0] if deferred else value):
            if channel in channels and deferred != nodes[name].defer:
                raise GraphChanged(f"`defer` of node {name!r} is different")
            continue
        spec = plan.stopped_at(name)
        if channel not in channels:
            raise GraphChanged(f"the join at {name!r}, which some of its branches have reached, is different")
        if deferred != spec.defer:
            raise GraphChanged(f"`defer` of node {name!r}, which is due to run, is different")
    for sources, target in plan.edges:
        passed = [name for name in sources if name in record["versions_seen"] and name != START]
        unknown = len(sources) > 1 and _join(sources, target) not in record["channel_versions"]
        if target in nodes and unknown and any(not nodes[name].error_handler for name in passed):
            raise GraphChanged(
                f"the join at {target!r} is new, and would wait for {passed[0]!r}, which has run"
            )


def reroute(checkpoints: Checkpoints, plan: Plan, chosen: Iterable[Target]) -> None:
    """Put `chosen` in place of what the routers chose at the latest checkpoint, that of an edited fork."""
    assert checkpoints.record is not None
    channels, routed = checkpoints.channels, checkpoints.record["routed"]
    finished = {*checkpoints.record["ran"], *routed["by"]}
    fixed = {end for starts, end in plan.edges if len(starts) == 1 and starts[0] in finished}
    stale = {TRIGGER + name for name in routed["to"] if name not in fixed}
    sends = [send for place, send in enumerate(channels.get(SENDS, ())) if place not in routed["sends"]]
    # Each channel that makes a node run, with its value.
    due: dict[str, Any] = {key: None for key in channels if key.startswith(TRIGGER) and key not in stale}
    for target in chosen:
        if isinstance(target, Send):
            sends.append(target)
        else:
            due[TRIGGER + target] = None
    for starts, end in plan.edges:
        if value := channels.get(key := _join(starts, end)):
            arrived = value[0] if plan.nodes[end].defer else value
            if len(arrived) == len(starts):
                due[key] = arrived
    deferred = {key for key in due if plan.nodes[_target(key)].defer}
    last = not sends and len(deferred) == len(due)
    triggers = {key: (value, last) if key in deferred else value for key, value in due.items()}
    checkpoints.amend(triggers | {SENDS: sends}, removed=stale - triggers.keys())


def _join(sources: Iterable[str], target: str) -> str:
    return f"{JOIN}{'+'.join(sources)}:{target}"


def _target(channel: str) -> str:
    return channel.rpartition(":")[2]
