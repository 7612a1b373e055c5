"""The search for a partition, from first draft to confirmed regions."""

from __future__ import annotations

from typing import NamedTuple

from onnxifi_py.partition.planner import Job, Planner
from onnxifi_py.partition.rewriting import Choice, Rewriter
from onnxifi_py.regions.region import Region


class Outcome(NamedTuple):
    """Where the search ended."""

    regions: list[Region]
    planner: Planner  # of the model as it was rewritten. Its draft is the final cut
    chosen: Choice
    rewriter: Rewriter  # of the job's own model, with all that the backends have said


def search(job: Job) -> Outcome:
    """Draft a cut, rewrite where that saves a region, and ask about the regions, until stable.

    Asking costs the most, so it comes last in a round. A round that is not the last adds a refusal
    to the planner, and that is replaced only after the rewriter has one more, so the search ends.
    Most take one round.
    """
    planner = Planner(job).with_enough_types()
    rewriter = Rewriter(planner)
    chosen: Choice = {}
    while True:
        if (better := rewriter.choose()) != chosen:
            planner, chosen = rewriter.apply(better), better
        regions = planner.regions()
        if planner.confirm(regions):
            planner.check_steering()
            return Outcome(regions, planner, chosen, rewriter)
        rewriter.learn_from(planner, chosen)
