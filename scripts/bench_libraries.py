"""`patch()` under unmodified libraries, and a decoder, each beside the same without it.

    pip install . fastembed piper-tts silero-vad optimum-onnx
    python scripts/bench_libraries.py [fastembed piper silero optimum binding top1]

optimum-onnx wants an older transformers than the tests do, so this needs its own environment.
"""

from __future__ import annotations

import gc
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import corpus
import onnxifi_py

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (
    *(f"{text}What is this about?" for text in corpus.TEXTS),
    *("Write a short poem about the sea.", "How does a refrigerator work?"),
    *("Name three uses of a linked list.", "Why is the sky blue?", "Explain inflation to a child."),
    *("Give me a recipe for soup.", "Who were the Vikings?", "Write a Python function to sort."),
)
NEW_TOKENS = 48
Work = Callable[[int], np.ndarray]  # of the number of a text. Those from 3 on are unseen


def fastembed() -> Work:
    import fastembed
    from fastembed.common.model_description import ModelSource, PoolingType

    if all(each["model"] != "minilm" for each in fastembed.TextEmbedding.list_supported_models()):
        source = ModelSource(hf="Xenova/all-MiniLM-L6-v2")
        fastembed.TextEmbedding.add_custom_model("minilm", PoolingType.MEAN, True, source, 384)
    model = fastembed.TextEmbedding("minilm", cache_dir=str(corpus.CACHE / "fastembed"))
    return lambda n: np.array([*model.embed([corpus.TEXTS[n] * k for k in (1, 2, 3, 4)])])


def piper() -> Work:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    config = hf_hub_download("rhasspy/piper-voices", f"{corpus.PIPER}.json")
    voice = PiperVoice.load(corpus.path("piper"), config)
    quiet = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return lambda n: np.concatenate(
        [chunk.audio_float_array for chunk in voice.synthesize(corpus.TEXTS[n], quiet)]
    )


def silero() -> Work:
    import torch
    from silero_vad import load_silero_vad

    model = load_silero_vad(onnx=True)
    speech = [torch.from_numpy(corpus.sample("silero", n)["input"][0]).repeat(60) for n in range(6)]
    return lambda n: model.audio_forward(speech[n], 16000).numpy()


def decoder(*, binding: bool = False) -> tuple[Any, Callable[[int], Any]]:
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    if not (folder := corpus.CACHE / "smollm2").exists():
        export = [
            shutil.which("optimum-cli", path=str(Path(sys.executable).parent)),
            "export",
            "onnx",
        ]
        subprocess.run(
            [*export, "-m", DECODER, "--task", "text-generation-with-past", folder], check=True
        )
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def prompt(n: int) -> Any:
        chat = [{"role": "user", "content": QUESTIONS[n]}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    return ORTModelForCausalLM.from_pretrained(folder, use_io_binding=binding), prompt


def generated(model: Any, ids: Any, count: int = NEW_TOKENS) -> Any:
    mask = ids.new_ones(ids.shape)
    return model.generate(ids, attention_mask=mask, min_new_tokens=count, max_new_tokens=count)


def decode(session: Any, ids: np.ndarray) -> None:
    """Greedy generation with the session alone, its prompt included."""
    caches = [port for port in session.get_inputs() if port.name.startswith("past")]
    pasts, seen = [np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in caches], 0
    for _ in range(NEW_TOKENS):
        places = np.arange(seen, seen := seen + ids.shape[1])[None]
        feed = {"input_ids": ids, "position_ids": places, "attention_mask": np.ones((1, seen), int)}
        logits, *pasts = session.run(
            None, feed | {p.name: past for p, past in zip(caches, pasts, strict=True)}
        )
        ids = logits[:, -1:].argmax(-1)


def optimum(*, binding: bool = False) -> Work:
    model, prompt = decoder(binding=binding)
    return lambda n: generated(model, prompt(n), 24).numpy()


def speed(theirs: Callable[[], object], ours: Callable[[], object], rounds: int = 5) -> float:
    def seconds(work: Callable[[], object]) -> float:
        time.sleep(0.1)
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return statistics.median(seconds(theirs) / seconds(ours) for _ in range(rounds))


def settled(
    make: Callable[[], Any], use: Callable[[Any], object], **wishes: Any
) -> tuple[Any, Any]:
    """What the library made under the patch, and the statistics of its session."""
    gc.collect()
    with onnxifi_py.patch(**wishes):
        made = make()
    use(made)
    (session,) = (
        each
        for each in gc.get_objects()
        if type(each).__name__ == "InferenceSession" and hasattr(each, "settle")
    )
    session.settle()
    return made, session.stats


def compare(name: str, make: Callable[[], Work]) -> None:
    ours, stats = settled(make, lambda work: [work(n) for n in (0, 1, 2) * 2])
    theirs = make()
    pairs = [(ours(n), theirs(n)) for n in (3, 4, 5)]
    error = max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)
    ratio = speed(*(lambda work=work: [work(n) for n in (3, 4, 5)] for work in (theirs, ours)))
    print(
        *(
            f"    {t['plan']}: {t['seconds'] * 1e3:.3g} ms, {t['reason']}"
            for t in stats()["trials"]
        ),
        sep="\n",
    )
    print(f"{name}: {ratio:.2f}x on {stats()['engine']}, error {error:.1e}: {stats()['reason']}")


def top1() -> None:
    """Tuned on six prompts. On eight others, both models are fed onnxruntime's tokens step by step."""
    import torch

    (ours, prompt), stats = settled(
        decoder,
        lambda made: [generated(made[0], made[1](n)) for n in range(6)],
        score="top1",
        min_score=0.97,
    )
    theirs, same = decoder()[0], []
    for ids in map(prompt, range(6, len(QUESTIONS))):
        whole, pasts, start = generated(theirs, ids, 64), [None, None], 0
        for end in range(ids.shape[1], whole.shape[1]):
            feed = {
                "input_ids": whole[:, start:end],
                "attention_mask": torch.ones(1, end, dtype=int),
            }
            feed["position_ids"] = torch.arange(start, end)[None]
            results = [
                m(**feed, past_key_values=p) for m, p in zip((ours, theirs), pasts, strict=True)
            ]
            same.append(len({int(each.logits[0, -1].argmax()) for each in results}) == 1)
            pasts, start = [each.past_key_values for each in results], end
    for trial in stats()["trials"]:
        print(
            f"    {trial['plan']}: {trial['seconds'] * 1e3:.3g} ms, {trial['score']}, {trial['reason']}"
        )
    ids = prompt(8)
    tokens, reading = (
        speed(*(lambda m=m, n=count: generated(m, ids, n) for m in (theirs, ours)))
        for count in (NEW_TOKENS, 1)
    )
    direct = speed(*(lambda m=m: decode(m.session, ids.numpy()) for m in (theirs, ours)))
    print(
        f"top1: {direct:.2f}x the tokens a second in a plain loop, {tokens:.2f}x through generate, "
        f"and {reading:.2f}x on the prompt, on "
        f"{stats()['engine']}. The same top token in {np.mean(same):.1%} of {len(same)} steps"
    )


CASES: dict[str, Callable[[], None]] = {
    "fastembed": lambda: compare("fastembed", fastembed),
    "piper": lambda: compare("piper-tts", piper),
    "silero": lambda: compare("silero-vad", silero),
    "optimum": lambda: compare("optimum-onnx", optimum),
    "binding": lambda: compare("optimum-onnx with binding", lambda: optimum(binding=True)),
    "top1": top1,
}

if __name__ == "__main__":
    import os

    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["ONNXIFI_CACHE"] = cache
            CASES[case]()
