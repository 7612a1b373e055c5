"""What `transform` returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import onnx

from onnxifi_py.backend.discovery import device_names
from onnxifi_py.backend.handle import Handle
from onnxifi_py.backend.refusal import Code, Refusal
from onnxifi_py.errors import OnnxifiError
from onnxifi_py.gc_pause import gc_paused
from onnxifi_py.model.costs import Costs
from onnxifi_py.model.index import Node, in_order
from onnxifi_py.model.ops import QUANTIZE
from onnxifi_py.model.types import UNKNOWN, dims, is_static, nominal
from onnxifi_py.model.units import is_copy
from onnxifi_py.names import required
from onnxifi_py.partition import explain, load
from onnxifi_py.partition.pipeline import search
from onnxifi_py.partition.planner import Applied, Job, Placement
from onnxifi_py.partition.rewriting import Rewriter
from onnxifi_py.progress import announce
from onnxifi_py.regions.enclosed import Enclosed, enclosed
from onnxifi_py.regions.engines import Engines
from onnxifi_py.regions.partitioned import PartitionedModel
from onnxifi_py.regions.region import Region
from onnxifi_py.rewrite.shapes import with_shapes
from onnxifi_py.wording import count


@dataclass(frozen=True)
class Placed:
    """Where one node runs."""

    node: str
    op: str
    reason: str | None  # why it was left behind
    backend: str  # the engine that runs it
    region: int | None = None
    code: str | None = None  # of the first backend's refusal
    device: str = ""  # its region's


@dataclass(frozen=True)
class Why:
    """What `--why` says of one node."""

    placed: Placed
    path: list[Placed]  # from one region, through nodes left behind, to another


@dataclass(frozen=True)
class Totals:
    """Weight-only nodes are not counted. FLOPs and bytes are estimates."""

    nodes: int
    nodes_offloaded: int
    flops: int
    flops_offloaded: int
    bytes_crossing: int

    @property
    def share(self) -> float:
        """Of the FLOPs that is offloaded, or of the nodes if none computes anything."""
        return (
            self.flops_offloaded / self.flops
            if self.flops
            else self.nodes_offloaded / (self.nodes or 1)
        )


@dataclass(frozen=True)
class ShapeHint:
    """What fixing the inputs at these (nominal) shapes would give."""

    shapes: dict[str, tuple[int, ...]]
    regions: int
    share: float


@dataclass(frozen=True)
class Trial:
    """A plan that `tune` measured."""

    plan: str
    seconds: float
    error: float
    regions: int
    chosen: bool
    score: float | None = None
    reason: str = ""  # why it won or lost


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Partition(PartitionedModel):
    """A partitioned model with its explanation. What costs time is worked out when asked for."""

    job: Job
    refusals: Mapping[str, Sequence[Refusal]]  # for each node left behind, each backend's
    rewrites: list[Applied]
    trials: list[Trial] = field(default_factory=list)  # if `tune` made it
    answers: Rewriter | None = None  # spares the explanation from asking the backends again

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"answers": None}

    @cached_property
    def _rewriter(self) -> Rewriter:
        return self.answers or search(self.job).rewriter

    @cached_property
    def _placement(self) -> Placement:
        nodes = self.source.nodes
        return Placement(
            [self.source.named(region.members) for region in self.regions],
            refusals={nodes[name]: list(reasons) for name, reasons in self.refusals.items()},
        )

    @cached_property
    def _numbers(self) -> dict[Node, int]:
        groups = enumerate(self._placement.groups)
        return {node: number for number, group in groups for top in group for node in top.walk()}

    @cached_property
    def _engines(self) -> Engines:
        return Engines()

    def _placed(self, node: Node) -> Placed:
        if (number := self._numbers.get(node)) is not None:
            region = self.regions[number]
            return Placed(
                node.name, node.op, None, region.backend, number, None, region.device_name
            )
        if node.constant:
            reason = "it reads only weights, so it is computed once"
            return Placed(node.name, node.op, reason, "", code=Code.CONSTANT.value)
        refusals = self.refusals[node.name]
        reason = str(refusals[0])
        if len(set(refusals)) > 1:
            each = map("{}: {}".format, device_names(self.job.backends), refusals)
            reason = "; ".join(dict.fromkeys(each))
        home = self._engines.home_of(self.source, node)
        return Placed(node.name, node.op, reason, home, code=refusals[0].code.value)

    @cached_property
    def fallback(self) -> list[Placed]:
        """Each node that no backend takes, with the reason."""
        left = in_order(self._placement.refusals)
        return [self._placed(node) for node in left if not is_copy(node)]

    def why(self, pattern: str) -> list[Why]:
        """For each node that matches: where it runs, why, and a path that keeps two regions apart."""
        gaps = explain.Gaps(self._placement)
        nodes = self.source.named(required(pattern, self.source.nodes, "node"))
        return [Why(self._placed(node), [*map(self._placed, gaps.path(node))]) for node in nodes]

    @property
    def costs(self) -> Costs:
        """Estimates of work and bytes in its model."""
        return Costs.of(self.source)

    def flops(self, region: Region) -> int:
        """The estimated work in one of its regions."""
        return sum(map(self.costs.flops_within, self.source.named(region.members)))

    @cached_property
    def totals(self) -> Totals:
        """How much is offloaded, and how much crosses the cuts."""
        offloaded = sum(len(region.nodes) for region in self.regions)
        return Totals(
            offloaded + len(self.fallback),
            offloaded,
            sum(map(self.costs.flops_within, self.source.graph.nodes)),
            explain.offloaded_flops(self._placement, self.costs),
            explain.crossing_bytes(self.source, self._placement, self.costs.bytes),
        )

    @cached_property
    def stages(self) -> list[load.Stage]:
        """Each stage's weights, work and traffic, if it was cut into stages."""
        names = device_names(self.backends)
        return load.stages_of(self.source, self.regions, names) if self.job.stages else []

    def throughput(
        self, link_speed: float = load.LINK_SPEED, device_speed: float = load.DEVICE_SPEED
    ) -> float:
        """The runs a second to expect of its stages, at so many bits and FLOPs a second."""
        if not (link_speed > 0 and device_speed > 0):
            raise OnnxifiError("The speeds of a link and of a device must be above zero.")
        return load.throughput(self.stages, link_speed, device_speed)

    @property
    def needs_integers(self) -> bool:
        """Whether its backend takes next to none of a float model, and lets no float into a region."""
        if self.totals.share > 0.01 or any(
            node.op in QUANTIZE for node in self.source.nodes.values()
        ):
            return False
        floats = {"x": onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [1, 1, 1, 1])}
        return bool(self.backends[0].ask_about_values(floats))

    @cached_property
    def blockers(self) -> list[explain.Blocker]:
        """What taking each kind of refused node would gain, the best first."""
        announce("Ranking the blockers")
        return explain.blockers(self._rewriter)

    @cached_property
    def fixes(self) -> list[explain.Fix]:
        """Steps towards one region."""
        return explain.fixes(self._rewriter)

    @cached_property
    def shape_hint(self) -> ShapeHint | None:
        """Set if a backend blames shapes, and fixing the inputs' shapes would indeed help."""
        model = self.job.model
        types = {name: model.types[name] for name in model.required_inputs}
        shapes = {n: nominal(s) for n, t in types.items() if (s := dims(t)) and not is_static(t)}
        if not shapes or not any(map(self._may_need_fixed_shapes, self.refusals)):
            return None
        try:
            other = partition(replace(self.job, model=with_shapes(model, shapes)))
        except OnnxifiError:  # the nominal sizes do not suit this model
            return None
        helps = other.totals.share > self.totals.share + 0.01 or 0 < len(other.regions) < len(
            self.regions
        )
        return ShapeHint(shapes, len(other.regions), other.totals.share) if helps else None

    @cached_property
    def not_shipped(self) -> list[Enclosed]:
        """The nodes with regions in their bodies, which only a Session offloads."""
        return enclosed(self.source, self.regions)

    def _may_need_fixed_shapes(self, name: str) -> bool:
        codes, node = {refusal.code for refusal in self.refusals[name]}, self.source.nodes[name]
        types = (self.source.types.get(value, UNKNOWN) for value in (*node.reads, *node.writes))
        return Code.OPEN_SHAPE in codes or (
            Code.DECLINED in codes and not all(map(is_static, types))
        )

    def violations(
        self, max_regions: int | None = None, require_offload: float | None = None
    ) -> list[str]:
        """Which of these requirements fail, and what breaks them. `require_offload` is in percent."""
        found = []
        if max_regions is not None and len(self.regions) > max_regions:
            fix = next((fix for fix in self.fixes if fix.regions <= max_regions), None)
            ops = (
                fix.ops if fix else list(dict.fromkeys(blocker.op for blocker in self.blockers))[:5]
            )
            cause = f": cut by {', '.join(ops)}" if ops else ""
            found.append(
                f"{len(self.regions)} regions, but at most {max_regions} are allowed{cause}"
            )
        if require_offload is not None and 100 * self.totals.share < require_offload:
            worst = sorted(self.blockers, key=lambda blocker: -blocker.flops_gained)[:3]
            found.append(
                f"{100 * self.totals.share:.4g}% of the FLOPs are offloaded, but {require_offload:g}% "
                f"are required: left behind are {', '.join(f'{b.op} ({b.reason})' for b in worst)}"
            )
        return found

    @gc_paused()
    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        regions = [
            {
                "backend": region.backend,
                "device": region.device_name,
                "stage": region.stage,
                "options": dict(region.options),
                "simulated": region.simulated,
                "flops": self.flops(region),
                "nodes": region.nodes,
                "inputs": region.inputs,
                "outputs": region.outputs,
            }
            for region in self.regions
        ]
        fields = ("node", "op", "reason", "code", "backend")
        return {
            "totals": asdict(self.totals),
            "regions": regions,
            "stages": [asdict(stage) for stage in self.stages],
            "fallback": [{key: getattr(left, key) for key in fields} for left in self.fallback],
            "rewrites": [asdict(applied) for applied in self.rewrites],
            "blockers": [asdict(blocker) for blocker in self.blockers],
            "tolerance": self.tolerance,
            "trials": [asdict(trial) for trial in self.trials],
            "fixes": [asdict(fix) for fix in self.fixes],
            "not_shipped": [asdict(each) for each in self.not_shipped],
            "shape_hint": self.shape_hint and asdict(self.shape_hint),
        }

    def __repr__(self) -> str:
        offloaded = sum(len(region.nodes) for region in self.regions)
        left = Counter(node.op for node in self._placement.refusals if not is_copy(node))
        ops = [f"{number} {op}" for op, number in left.most_common(4)]
        if len(left) > len(ops):
            ops.append("...")
        return (
            f"Partition for {', '.join(dict.fromkeys(each.name for each in self.backends))}: "
            f"{count(len(self.regions), 'region')}, {offloaded} of {offloaded + left.total()} nodes offloaded"
            + (f"; left behind: {', '.join(ops)}" if ops else "")
        )


def _on_its_device(devices: Sequence[Handle], names: Sequence[str], region: Region) -> Region:
    """A device with a capacity gets no further forms, each of which may hold the weights again."""
    backend = devices[place := (region.device or 0) if region.stage is None else region.stage]
    unit = int(names[place].rpartition("#")[2]) if names[place] != backend.name else None
    shapes = region.specializations if backend.settings.capacity is None else ()
    return replace(region, device=place, options=backend.options, unit=unit, specializations=shapes)


def partition(job: Job) -> Partition:
    """Run the pipeline, and freeze what it found."""
    regions, planner, rewrites, rewriter = search(job)
    own = planner.model.opsets[""]
    for version in sorted({region.opset for region in regions if region.opset}):
        nodes = [name for region in regions if region.opset == version for name in region.nodes]
        rewrites.append(Applied("opset", f"opset {own} to {version}", nodes))
    return Partition(
        planner.model,
        [*map(partial(_on_its_device, job.devices, device_names(job.devices)), regions)],
        job.devices,
        strict=job.strict,
        job=job,
        refusals={node.name: reasons for node, reasons in planner.refusals.items()},
        rewrites=rewrites,
        answers=rewriter,
    )
