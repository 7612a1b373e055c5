"""What a trial's worker starts with: it steps aside for the service before it imports anything large."""

import contextlib
import os
import pickle
import warnings
from pathlib import Path
from typing import Any

from onnxifi_py.dropin.wishes import Wishes

_NICENESS = 10


def run(request: dict[str, Any]) -> dict[str, Any]:
    """The verdict of `trial.run`."""
    settings = {"oom_score_adj": 1000}
    if request["live"]:
        os.nice(_NICENESS)
        settings["autogroup"] = _NICENESS  # or Linux gives a new session as much as all the service
    for name, value in settings.items():
        with contextlib.suppress(OSError):
            Path("/proc/self", name).write_text(str(value))
    with open(os.devnull, "wb") as nowhere:  # the service's log is not ours
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    warnings.simplefilter("ignore")
    from onnxifi_py.dropin import trial

    wishes = Wishes(*pickle.loads(request["wishes"])) if request["wishes"] else Wishes()
    request["wishes"] = wishes
    return trial.run(**request)
