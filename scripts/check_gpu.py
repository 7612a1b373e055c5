"""Everything that needs a CUDA device: the tests, the conformance kit, and the timings.

    python scripts/check_gpu.py [tests kit vision fp8]

It downloads nothing. It needs the extra `test-gpu`. Its models have random weights.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch

from onnxifi_py import Session, check_backend, quantize, transform, tune
from onnxifi_py.measure.timing import race
from onnxifi_py.runtime.checks.difference import error
from onnxifi_py.runtime.specializations import SIGHTINGS

Call = Callable[[], object]


def medians(calls: dict[str, Call]) -> dict[str, float]:
    for call in calls.values():
        for _ in range(SIGHTINGS + 4):
            call()
            if isinstance(call, partial):  # of a Session's `run`
                call.func.__self__.settle()
    times = {key: timing.median for key, timing in race(calls, len(calls)).items()}
    print(", ".join(f"{key} {seconds * 1e3:.2f} ms" for key, seconds in times.items()), flush=True)
    return times


def by_hand(module: torch.nn.Module, x: np.ndarray) -> dict[str, Call]:
    """Eager PyTorch and a CUDA graph, both from numpy to numpy."""
    given, graph = torch.from_numpy(x).cuda(), torch.cuda.CUDAGraph()
    module(given)
    with torch.cuda.graph(graph):
        result = module(given)

    def replay() -> object:
        given.copy_(torch.from_numpy(x))
        graph.replay()
        return result.cpu().numpy()

    return {"eager": lambda: module(torch.from_numpy(x).cuda()).cpu().numpy(), "graph": replay}


def vision(name: str, folder: Path) -> dict[str, float]:
    import torchvision

    module, path = torchvision.models.get_model(name).eval(), folder / f"{name}.onnx"
    for layer in module.modules():  # ViT's head starts as zeros, which would hide every error
        if isinstance(layer, torch.nn.Linear):
            layer.reset_parameters()
    x = torch.randn(1, 3, 224, 224)
    torch.onnx.export(module, (x,), path, input_names=["x"], opset_version=20, verbose=False)
    feed, expected = {"x": x.numpy()}, module(x).numpy()
    sessions = {
        "f32": Session(transform(path, "torch:device=cuda", strict=True)),
        "tuned": Session(tune(path, feed, tolerance=1e-2, budget=30), strict=True),
    }
    calls = {key: partial(session.run, None, feed) for key, session in sessions.items()}
    times = medians(calls | by_hand(module.cuda(), feed["x"]))
    errors = {key: error(call()[0], expected) for key, call in calls.items()}
    print(
        f"{name}: {times['f32'] / times['graph']:.2f}x the graph's time (target 1.1x); errors {errors}"
    )
    assert errors["f32"] < 1e-4
    assert errors["tuned"] < 1e-2
    return {key: times["eager"] / times[key] for key in sessions}


def large_mlp(width: int = 8192) -> None:
    """Its rows stay on the device, or moving them would be all that is timed."""
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[N, {width}] x) => (float[N, {width}] y) {{
            a = MatMul(x, w0) b = Relu(a) c = MatMul(b, w1) d = Relu(c) y = MatMul(d, w2) }}""")
    weights = [torch.randn(width, width) / width**0.5 for _ in range(3)]
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(w.numpy(), f"w{n}") for n, w in enumerate(weights)
    )
    x = torch.randn(width, width, device="cuda")
    small = quantize(model, {"x": x[:64].cpu().numpy()}).model
    halves, half_x = [w.cuda().bfloat16() for w in weights], x.bfloat16()
    calls: dict[str, Call] = {
        "bf16": lambda: ((half_x @ halves[0]).relu() @ halves[1]).relu() @ halves[2]
    }
    for switch in ("false", "true"):
        part = transform(small, f"torch:device=cuda,precision=bf16,compile={switch}", strict=True)
        calls[f"FP8, compile={switch}"] = partial(
            Session(part, device_outputs="y").run, None, {"x": x}
        )
    times = medians(
        {k: lambda call=call: (call(), torch.cuda.synchronize()) for k, call in calls.items()}
    )
    print(
        f"A large MLP in FP8: {times.pop('bf16') / min(times.values()):.2f}x bfloat16 (target 1.5x)"
    )


def tests() -> None:
    file = Path(__file__).parents[1] / "tests/backends/test_torch.py"
    chosen = "not real_model and not lower_precision"  # those need the corpus
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", file, "-m", "", "-k", chosen]
    subprocess.run(command, check=True)


def kit() -> None:
    found = check_backend("torch:device=cuda", fuzz=400, seed=100_000)
    lines = repr(found).splitlines()
    print(lines[0], *lines[-2 - len(found.faults) :], sep="\n")
    assert found.ok


def both_vision_models() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = [vision(name, Path(scratch)) for name in ("resnet50", "vit_b_16")]
    for key, target in (("f32", 1.5), ("tuned", 4)):
        mean = statistics.geometric_mean(row[key] for row in rows)
        print(f"{key}: {mean:.2f}x eager float32 (target {target}x)")


PARTS: dict[str, Call] = {
    "tests": tests,
    "kit": kit,
    "vision": both_vision_models,
    "fp8": large_mlp,
}

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device here.")
    print(torch.cuda.get_device_name(), torch.__version__)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    failed = []
    for name in sys.argv[1:] or PARTS:
        try:
            with torch.no_grad():
                PARTS[name]()
        except Exception:  # the other parts are still wanted
            traceback.print_exc()
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
