"""Damage files at random and use them. test_damage.py runs this in a process with caps on it.

Arguments: the kind of file, the first seed and the number of seeds. It prints each failure.
"""

import faulthandler
import json
import os
import random
import resource
import shutil
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnx

from onnxifi_py import OnnxifiError, Session, split, transform, verify_captured
from onnxifi_py.report.text import partition_report
from onnxifi_py.runtime import cache
from onnxifi_py.runtime.feeds import generate

FIXTURES = Path(__file__).with_name("fixtures") / "format1"
NUMBERS = (0, 1, -1, 2, 7, -7, 300, 2**31, 2**62, -(2**63))
WORDS = ("", "x", "y", "w", "Relu", "If", "../up", "/abs", "onnxifi", "trt", "é\n", "[1]", "{}")
VALUES = (None, True, -1, 2**70, 1.5, "", "../outside", "/abs", "a\0", [], [[]], {}, {"a": 1})


def in_bytes(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(4):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + rng.randint(1, 20)]
        case 2:
            data[at:at] = data[rng.randrange(len(data)) :][: rng.randint(1, 20)]
        case _:
            for _ in range(rng.randint(1, 3)):
                data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)


def messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from messages(inner)


def in_fields(data, rng):
    """Still a protobuf, so that the damage reaches past the parser."""
    model = onnx.ModelProto.FromString(data)
    message = rng.choice([each for each in messages(model) if each.ListFields()])
    field, value = rng.choice(message.ListFields())
    choices = {field.TYPE_STRING: WORDS, field.TYPE_BYTES: [word.encode() for word in WORDS]}
    new = rng.choice(choices.get(field.type, NUMBERS))
    try:
        if rng.random() < 0.2 or (field.message_type and not field.is_repeated):
            message.ClearField(field.name)
        elif not field.is_repeated:
            setattr(message, field.name, new)
        elif field.message_type or rng.random() < 0.3:
            rng.choice([value.pop, lambda index: value.append(value[index])])(
                rng.randrange(len(value))
            )
        else:
            value[rng.randrange(len(value))] = new
    except ValueError:  # a number that the field cannot hold
        message.ClearField(field.name)
    return model.SerializeToString()


def in_json(data, rng):
    tree = parent = json.loads(data)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.85):
            break
        parent = parent[key]
    if rng.random() < 0.3:
        del parent[key]
    else:
        parent[key] = rng.choice(VALUES)
    return json.dumps(tree).encode()


def in_toml(data, rng):
    lines = data.decode().splitlines()
    at = rng.choice([number for number, line in enumerate(lines) if "=" in line])
    value = rng.choice(
        [
            '""',
            "[]",
            "{}",
            "-1",
            "nan",
            "true",
            "[[1]]",
            "[{}]",
            "{ a = [] }",
            "2000-01-01",
            '["x", 1]',
        ]
    )
    lines[at] = f"{lines[at].partition('=')[0]}= {value}"
    return "\n".join(lines).encode()


def spoil(path, rng, *ways):
    path.write_bytes(rng.choice([in_bytes, *ways, *ways])(path.read_bytes(), rng))


def models(rng):
    path = Path(rng.choice(["model.onnx", "partitioned.onnx", "tuned.onnx", "pieces/piece_0.onnx"]))
    spoil(path, rng, in_fields)
    if rng.random() < 0.4:
        session = Session(path)
    else:
        shapes = rng.choice([None, None, {"x": (2, 4, 6, 6)}])
        part = transform(path, rng.choice(["npu.toml", "openvino", "reference"]), shapes=shapes)
        part.to_dict(), partition_report(part, "")
        part.save("out/saved.onnx")
        split(part, "out/pieces")
        session = Session("out/saved.onnx")
    session.get_inputs(), session.get_outputs()
    session.run(None, generate(session.source, {}))


def profiles(rng):
    spoil(Path("npu.toml"), rng, in_toml)
    transform("model.onnx", "npu.toml").to_dict()


def manifests(rng):
    shutil.copytree("pieces", "out/pieces")
    if rng.random() < 0.8:
        spoil(Path("out/pieces/manifest.json"), rng, in_json)
    else:
        spoil(rng.choice(sorted(Path("out/pieces").glob("*.npz"))), rng)
    try:
        verify_captured(
            "out/pieces", rng.choice(["pieces", "inputs.npz", "pieces/piece_0.0.outputs.npz"])
        )
    finally:
        split("partitioned.onnx", "out/pieces")


def caches(rng):
    cache.WORTH_STORING, feed = 0, dict(np.load("inputs.npz"))
    with Session("tuned.onnx", cache="out/cache", strict=True) as session:
        expected = session.run(None, feed)
    spoil(rng.choice(sorted(Path("out/cache").iterdir())), rng)
    with Session("tuned.onnx", cache="out/cache", strict=True) as session:
        results = session.run(None, feed)
    assert all(map(np.array_equal, results, expected))


def main(kind, first, count):
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
    warnings.simplefilter("ignore")
    home = Path.cwd()
    for seed in range(int(first), int(first) + int(count)):
        shutil.rmtree(home / "work", ignore_errors=True)
        os.chdir(shutil.copytree(FIXTURES, home / "work"))
        Path("out").mkdir()
        (home / "seed").write_text(str(seed))
        before = set(home.rglob("*"))
        faulthandler.dump_traceback_later(60, exit=True)
        try:
            globals()[kind](random.Random(seed))
        except OnnxifiError:
            pass
        except Exception:
            print(f"seed {seed}:", *traceback.format_exc().splitlines()[-7:], sep="\n", flush=True)
        if strays := [
            p for p in set(home.rglob("*")) - before if home / "work/out" not in p.parents
        ]:
            print(f"seed {seed} wrote {strays}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
