"""onnxruntime's OpenVINO provider, timed on request. bench_tune.py runs this in the peer's environment.

Arguments: the model, a setting, a file for its outputs, and .npz inputs. It prints "ready",
and then, for each line that it reads, the times of the calls in a block of that many seconds.
"""

import itertools
import json
import os
import sys
import time

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

import numpy as np
import onnxruntime

model, setting, outputs, *files = sys.argv[1:]
feeds = [dict(np.load(file)) for file in files]
options = onnxruntime.SessionOptions()
options.log_severity_level = 4
provider = {"device_type": "CPU"}
if setting != "default":  # as its documentation advises, and with the precision spelt out
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    precision, _, fixed = setting.partition(" ")
    provider["load_config"] = json.dumps({"CPU": {"INFERENCE_PRECISION_HINT": precision}})
    provider["disable_dynamic_shapes"] = "true" if fixed else "false"
session = onnxruntime.InferenceSession(model, options, [("OpenVINOExecutionProvider", provider)])
session.disable_fallback()
assert session.get_providers()[0] == "OpenVINOExecutionProvider"
np.savez(outputs, *(array for feed in feeds for array in session.run(None, feed)))
print("ready", flush=True)
turns = itertools.cycle(feeds)
for line in sys.stdin:
    times, end = [], time.perf_counter() + float(line)
    while (start := time.perf_counter()) < end or len(times) < 2 * len(feeds):
        session.run(None, next(turns))
        times.append(time.perf_counter() - start)
    print(json.dumps(times), flush=True)
