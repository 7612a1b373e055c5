"""The search for a partition, from first draft to confirmed regions."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from onnxifi_py.partition.fusing import FUSED, PARTS, Spelling, fused, spellings
from onnxifi_py.partition.planner import Applied, Job, Planner
from onnxifi_py.partition.rewriting import Choice, Rewriter, applied
from onnxifi_py.regions.region import Region


class Outcome(NamedTuple):
    """Where the search ended."""

    regions: list[Region]
    planner: Planner  # of the model as it was rewritten. Its draft is the final cut
    rewrites: list[Applied]
    rewriter: Rewriter  # of the model before those rewrites, with all that the backends have said


def search(job: Job) -> Outcome:
    """Cut the model. If a part of a spelt-out op is refused, try that as one op too.

    The fused form comes first where the first draft already calls for it, and wins a tie: devices
    compute it in more bits than its parts.
    """
    planner, outcomes = Planner(job).with_enough_types(), []
    if early := _worth_fusing(planner):
        outcomes.append(_settled(_with_fused(planner, early)))
    if not outcomes or outcomes[0].planner.draft.refusals or len(outcomes[0].regions) > 1:
        outcomes.append(_settled(planner))
        if len(late := _worth_fusing(planner)) > len(early):
            outcomes.insert(0, _settled(_with_fused(planner, late)))
    outcome = min(outcomes, key=_cost)
    outcome.planner.check_steering()
    return outcome


def _settled(planner: Planner) -> Outcome:
    """Draft a cut, rewrite where that helps, and ask about the regions, until stable.

    Asking costs the most, so it comes last in a round. A round that is not the last adds a refusal
    to the planner, and that is replaced only after the rewriter has one more, so the search ends.
    Most take one round.
    """
    planner = planner.with_enough_types()
    rewriter = Rewriter(planner)
    chosen: Choice = {}
    while True:
        if (better := rewriter.choose()) != chosen:
            planner, chosen = rewriter.apply(better), better
        regions = planner.regions()
        if planner.confirm(regions):
            return Outcome(regions, planner, [*planner.job.done, *applied(chosen)], rewriter)
        rewriter.learn_from(planner, chosen)


def _cost(outcome: Outcome) -> tuple[bool, int, bool, int]:
    left = outcome.planner.draft.refusals
    made = {name for each in outcome.rewrites if each.rewrite == "fuse" for name in each.nodes}
    is_in_vain = any(node.name in made for node in left)
    return not outcome.regions, len(outcome.regions), is_in_vain, len(left)


def _worth_fusing(planner: Planner) -> list[Spelling]:
    """The spellings with a node that the first backend refuses, if a backend may have another form."""
    job, first, draft = planner.job, planner.claims[0], planner.draft
    later = (node for group in draft.groups if draft.devices[group[0]] for node in group)
    refused = {node for node in (*draft.refusals, *later) if node.op in PARTS}
    if not refused or "fuse" in job.steering.switched_off:
        return []
    own = {op for each in job.backends for rewrite in each.rewrites() for op in rewrite.ops}
    ops = own.union(*(claims.ops for claims in planner.claims))
    has_patterns = any(claims.known_ops != claims.ops for claims in planner.claims)
    kinds = {kind for kind in FUSED if has_patterns or not ops.isdisjoint(FUSED[kind])}
    return [
        each
        for each in spellings(planner.model, kinds)
        if any(node in refused and first.why_not(node) for node in each.nodes)
        and all(map(job.steering.leaves_free, each.nodes))
        and not any(map(first.is_steered, each.nodes))
    ]


def _with_fused(planner: Planner, chosen: list[Spelling]) -> Planner:
    job = planner.job
    model = fused(planner.model, chosen, {op for claims in planner.claims for op in claims.ops})
    done = Applied.grouped(("fuse", model.nodes[each.nodes[-1].name]) for each in chosen)
    other = Planner(replace(job, model=model, done=[*job.done, *done]))
    parts = {node.name for each in chosen for node in each.nodes}
    other.learn_from(planner, lambda name: name not in parts)
    return other
