"""onnxruntime: the fallback, and a backend like any other."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir

from onnxifi_backends.fp8_faults import restore_old_infinity_rule, why_onnxruntime_rounds_wrongly
from onnxifi_py import (
    Backend,
    Compiled,
    DeclinedError,
    DeviceTensor,
    OnnxifiError,
    Subgraph,
    fp8,
    standard_ops,
    suggest,
)

# isort: split
import onnxruntime as ort  # after onnxifi_py, which switches its telemetry off

from onnxifi_backends.onnxruntime import calibration, resident, runner
from onnxifi_backends.onnxruntime.aborts import refuse_empty_batches
from onnxifi_backends.onnxruntime.graph import Draft
from onnxifi_backends.onnxruntime.narrow import LEAST_WEIGHTS, narrow_weights
from onnxifi_backends.onnxruntime.provider import PLAIN_OPTIONS, Provider
from onnxifi_backends.onnxruntime.runner import Phases, Recipe, Runner
from onnxifi_backends.onnxruntime.saturation import make_unsigned
from onnxifi_backends.onnxruntime.stock import (
    CPU,
    EXACT_PRODUCTS,
    config_entry,
    new_options,
    new_session,
    saturates,
)
from onnxifi_backends.onnxruntime.streamline import streamline
from onnxifi_backends.onnxruntime.versions import make_oldest

_CONTEXT = "com.microsoft::EPContext"
_TINY = 1 << 14  # elements; a piece whose tensors are all smaller gains nothing from threads
_changing_options = threading.Lock()


class OnnxRuntime(Backend):
    """With a `provider`, it takes only what that provider computes itself.

    On the processor, `streamline` rewrites a region for speed, and compiles it again for the shapes
    that repeat. `weights` does that too, and rounds large matrices to "int8", or to "int8-steps":
    only for a decoder's runs of one token.
    """

    name = "onnxruntime"
    reentrant = True
    shapes: Literal["open", "either", "fixed"] = "open"
    saved_options = ("provider", "streamline", "weights", *PLAIN_OPTIONS)

    def __init__(
        self,
        providers: str | Sequence[Any] | None = None,
        custom_ops: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
        sess_options: Any = None,
        provider: str | None = None,
        streamline: str | bool = False,
        weights: str = "f32",
        **provider_options: str,
    ) -> None:
        if provider_options and not provider:
            raise OnnxifiError(
                f"Backend 'onnxruntime' has no option {min(provider_options)!r}. "
                "For one of a provider's, name the provider too: provider=CUDA."
            )
        self._provider = Provider(provider, provider_options) if provider else None
        if sess_options is not None and (
            custom_ops or not isinstance(sess_options, ort.SessionOptions)
        ):
            raise OnnxifiError(
                "sess_options must be a SessionOptions, with any custom ops registered in it."
            )
        self.widens_float16 = self._provider is None
        self.precision = self._provider.precision if self._provider else "f32"
        self._weights = _choice("weights", weights, ("f32", "int8", "int8-steps"))
        self._streamlines = _choice("streamline", streamline, ("true", "false")) == "true"
        if self._weights != "f32":
            self.precision, self._streamlines = "int8", True
        if self._streamlines:
            self.shapes = "either"
            if provider:
                raise OnnxifiError("The options streamline and weights are not for a provider.")
        self._device = self._provider.device if self._provider else None
        if self._device:
            self.memory = "onnxruntime {}:{}".format(*self._device)
        if self._provider:
            self.context_sources = (
                self._provider.name,
                self._provider.name.removesuffix("ExecutionProvider"),
            )
        self._given_options = sess_options
        self._providers = providers.split(",") if isinstance(providers, str) else providers
        single = isinstance(custom_ops, str | os.PathLike)
        self._libraries = [os.path.abspath(p) for p in ([custom_ops] if single else custom_ops)]  # type: ignore[arg-type,union-attr]

    def supported_ops(self) -> Collection[str]:
        return _ops()

    def why_not_at_cut(self, value: ir.Value) -> str | None:
        """Its own kernels take any value of known type."""
        if self._provider:
            return super().why_not_at_cut(value)
        return None if value.type else "a value of unknown type"

    def why_not_region(self, subgraph: Subgraph) -> str | Mapping[str, str] | None:
        """Only a session shows what it takes."""
        if self._streamlines:  # what it cannot load, the fallback cannot either
            return None
        try:  # a provider's share depends on the optimisations
            session, _ = self._session(subgraph, optimise=bool(self._provider))
        except Exception as error:
            return f"onnxruntime refuses it: {str(error).split(' : ', 3)[-1][:200]}"
        return self._provider.left_to_cpu(session, subgraph) if self._provider else None

    def compile(self, subgraph: Subgraph) -> Compiled:
        """Fails if a provider would leave a node to the processor."""
        if self._weights == "int8-steps":
            subgraph = replace(subgraph, alone=False)  # since the two sessions take turns
            return Phases(*(Runner(*self._session(subgraph, narrow=n)) for n in (False, True)))
        session, recipe = self._session(subgraph, narrow=self._weights == "int8")
        is_precompiled = _CONTEXT in subgraph.ops  # with the host's nodes in between
        if (
            self._provider
            and not is_precompiled
            and (left := self._provider.left_to_cpu(session, subgraph))
        ):
            raise RuntimeError(left if isinstance(left, str) else min(left.values()))
        run = Runner(session, recipe)
        return resident.Bound(run, self._device, subgraph.resident) if self._device else run

    def adopt(self, tensor: Any) -> DeviceTensor:
        return resident.adopt(tensor)

    def dump(self, compiled: Compiled) -> bytes:
        """What its sessions were made from."""
        if self._provider or self._libraries or not isinstance(compiled, Runner | Phases):
            raise DeclinedError("only a plain session on the processor can be stored")
        return runner.dump(compiled)

    @classmethod
    def candidates(cls) -> list[Backend]:
        return [cls(streamline=True), cls(weights="int8"), cls(weights="int8-steps")]

    def may_speed_up(self, subgraph: Subgraph) -> bool:
        if self._weights == "f32":
            return subgraph.has_open_shapes and not subgraph.ops.isdisjoint(("Softmax", "If"))
        matrices = (w for w in subgraph.weights.values() if len(w.shape) == 2)
        size = sum(
            w.nbytes
            for w in matrices
            if w.dtype == ir.DataType.FLOAT and math.prod(w.shape) >= LEAST_WEIGHTS
        )
        has_cache = any(len(subgraph.shape(name) or ()) > 3 for name in subgraph.inputs)
        is_decoder = has_cache and "Softmax" in subgraph.ops and subgraph.has_open_shapes
        has_enough = 2 * size > sum(weight.nbytes for weight in subgraph.weights.values())
        return has_enough and (is_decoder or self._weights == "int8")

    def precompile(self, subgraph: Subgraph) -> Mapping[str, bytes]:
        """Have the provider write EPContext nodes, with their code inside."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "context.onnx")
            self._session(subgraph, context=path)
            data = path.read_bytes() if path.exists() else b""
        if not any(n.op_type == "EPContext" for n in onnx.ModelProto.FromString(data).graph.node):
            raise RuntimeError(f"{self.options.get('provider', CPU[0])} does not precompile")
        return {".ctx.onnx": data}

    @property
    def options(self) -> dict[str, str]:
        if self._weights != "f32":
            return {"weights": self._weights}
        if self._streamlines:
            return {"streamline": "true"}
        return self._provider.saved if self._provider else {}

    def describe(self) -> Mapping[str, str]:
        return {"version": ort.__version__, "providers": ", ".join(ort.get_available_providers())}

    @staticmethod
    def session_options(threads: int) -> Any:
        """New options for so many threads, for callers that may not import onnxruntime."""
        return new_options(threads)

    ranges = staticmethod(calibration.ranges)

    @staticmethod
    def unoptimised(model: onnx.ModelProto) -> Any:
        """A stock session that runs each node as it is written: an oracle, and a source of types."""
        return new_session(model, new_options(1, optimise=False))

    def _session(
        self,
        subgraph: Subgraph,
        *,
        optimise: bool = True,
        narrow: bool = False,
        context: Path | None = None,
    ) -> tuple[Any, Recipe]:
        """A session, and its recipe, which must outlive it. It writes its compiled form to `context`."""
        if reason := why_onnxruntime_rounds_wrongly(subgraph):
            raise RuntimeError(reason)
        shared = self._given_options is not None  # by all pieces, so they cannot hold weights
        options: Any = self._given_options if shared else self._options(subgraph, optimise)
        draft = self._draft(subgraph, options, narrow)
        # A provider that compiles passes the model on to its own reader, which wants it whole.
        size = sum(weight.nbytes for weight in subgraph.weights.values())
        if shared or (self._provider and size < 0.9 * onnx.checker.MAXIMUM_PROTOBUF):
            draft.inline()
        files: dict[str, np.ndarray] = {}
        for tensor in draft.model.graph.initializer:
            if tensor.name in draft.weights:
                files[name := f"weight{len(files)}"] = draft.weights[tensor.name]
                tensor.external_data.add(key="location", value=name)
        entries = {EXACT_PRODUCTS: "1"} | ({} if shared else _own_entries(subgraph))
        if context:
            for key, value in (("enable", 1), ("embed_mode", 1), ("file_path", context)):
                options.add_session_config_entry(f"ep.context_{key}", str(value))
        if not subgraph.alone:
            # Threads that go on spinning after a run would starve the next piece's engine.
            entries["session.force_spinning_stop"] = "1"
            # Or a product with dequantised weights would round its other operand to 8 bits.
            entries["session.qdq_matmulnbits_accuracy_level"] = "1"
        disabled = self._disabled_optimizers(subgraph, draft.model)
        recipe = Recipe(draft.model.SerializeToString(), files, entries, disabled, draft.guards)
        providers: object
        if self._provider:
            providers = self._provider.choose(options)
        else:
            providers = self._providers or (None if options.has_providers() else CPU)
        with _unoptimised_if(shared and subgraph.standby, options):
            session = recipe.session(options, providers)
        return session, recipe if files or not size else recipe._replace(model=b"")

    def _draft(self, subgraph: Subgraph, options: Any, narrow: bool) -> Draft:
        """The subgraph, with our repairs and rewrites."""
        model = onnx.ModelProto()
        model.CopyFrom(subgraph.skeleton)
        if _CONTEXT in subgraph.ops:
            _declare_contexts(model.graph, subgraph)
        restore_old_infinity_rule(model, subgraph)
        make_oldest(model)
        exact = config_entry(options, EXACT_PRODUCTS) in (None, "1")
        on_cpu = not self._provider and self._providers in (None, [], CPU)
        if on_cpu and subgraph.ops & {"GRU", "LSTM"}:
            refuse_empty_batches(model.graph)
        if exact and on_cpu and onnx.TensorProto.INT8 in subgraph.element_types and saturates():
            make_unsigned(model.graph, subgraph)
        if not on_cpu or options.has_providers():
            # TensorRT and others key their caches by names alone, so two fine-tunes would share one.
            model.graph.name = f"piece_{subgraph.digest.hex()}"
        draft = Draft(model, {name: weight.raw() for name, weight in subgraph.weights.items()})
        if self._streamlines:
            streamline(draft, fuses=not narrow)
        if narrow:
            narrow_weights(draft)
        return draft

    def _disabled_optimizers(self, subgraph: Subgraph, model: onnx.ModelProto) -> list[str]:
        # These change results: the first drops a rounding, and the second adds one,
        # without which an NPU refuses a quantised op whose bias is a float.
        disabled = [
            "DoubleQDQPairsRemover",
            *([] if subgraph.alone or self.precision == "f16" else ["WeightBiasQuantization"]),
        ]
        if self._streamlines:
            disabled += ["MatMulAddFusion", "SkipLayerNormFusion"]  # whose kernels are slower
        if self._provider and "AveragePool" in subgraph.ops:
            disabled.append("Pad_Fusion")  # which would undo the rewrite of a padded pool
        if subgraph.element_types & fp8.TYPES.keys():
            # These passes take every quantised type for an integer.
            disabled += [
                "ReluQuantRewrite",
                "ClipQuantRewrite",
                "WeightBiasQuantization",
                "QDQSelectorActionTransformer",
            ]
        if any(_is_fused_wrongly(node, subgraph) for node in model.graph.node):
            disabled.append("QDQSelectorActionTransformer")
        return disabled

    def _options(self, subgraph: Subgraph, optimise: bool) -> Any:
        options = new_options(subgraph.threads, optimise=optimise and not subgraph.standby)
        if subgraph.standby:
            options.enable_cpu_mem_arena = False
        if not subgraph.alone and _is_tiny(subgraph):
            options.intra_op_num_threads = 1
        for library in self._libraries:
            try:
                options.register_custom_ops_library(library)
            except Exception as error:
                raise OnnxifiError(
                    f"Custom-op library {library} cannot be loaded: {error}"
                ) from None
        return options


@contextlib.contextmanager
def _unoptimised_if(condition: bool, options: Any) -> Iterator[None]:
    """The user's options cannot be copied, so their level changes while one session is made."""
    if not condition:
        yield
        return
    with _changing_options:
        level = options.graph_optimization_level
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            yield
        finally:
            options.graph_optimization_level = level


def _choice(option: str, value: object, choices: Sequence[str]) -> str:
    if (word := str(value).lower()) not in choices:
        raise OnnxifiError(
            f"The option {option} cannot be {value!r}.{suggest(word, choices)} "
            f"Choose from: {', '.join(choices)}."
        )
    return word


def _own_entries(subgraph: Subgraph) -> dict[str, str]:
    """Those that would not suit every piece that shares the user's options."""
    entries = {"session.use_external_initializer_file_buffers_directly": "1"}
    if subgraph.standby:
        entries["session.disable_prepacking"] = "1"
    if subgraph.element_types & fp8.TYPES.keys():  # lets it dequantise weights once
        entries["session.disable_quant_qdq"] = "1"
    return entries


def _declare_contexts(graph: onnx.GraphProto, subgraph: Subgraph) -> None:
    """Nothing can be inferred through precompiled code."""
    ports = (
        n for node in graph.node if node.op_type == "EPContext" for n in (*node.input, *node.output)
    )
    inner = {name for node in graph.node for name in node.output}.difference(subgraph.outputs)
    for name in sorted(inner.intersection(ports)):
        graph.value_info.add(name=name, type=subgraph.port_type(name))


def _is_fused_wrongly(node: onnx.NodeProto, subgraph: Subgraph) -> bool:
    """Its integer kernels take one scale for an activation, and count a pool's last window wrongly."""
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        has_several = any(size != 1 for size in subgraph.shape(node.input[1]) or ())
        return has_several and node.input[0] not in subgraph.constants
    switches = (item.name for item in node.attribute if item.i)
    return node.op_type == "AveragePool" and {"ceil_mode", "count_include_pad"}.issubset(switches)


def _is_tiny(subgraph: Subgraph) -> bool:
    graph = subgraph.skeleton.graph
    tensors = [value.type.tensor_type for value in (*graph.input, *graph.output)]
    if all(
        tensor.elem_type in (onnx.TensorProto.INT64, onnx.TensorProto.BOOL) for tensor in tensors
    ):
        return not subgraph.weights
    return not subgraph.weights and all(
        tensor.HasField("shape") and 0 < math.prod(d.dim_value for d in tensor.shape.dim) < _TINY
        for tensor in tensors
    )


@cache
def _ops() -> frozenset[str]:
    # Not its list of kernels: asking for that kills some builds.
    schemas = ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return standard_ops() | {f"{each.domain}::{each.name}".removeprefix("::") for each in schemas}
