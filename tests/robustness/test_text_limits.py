"""Text files past a limit are refused quickly and by name, and no mutation of one gives another exception."""

import os
import random
import re
from pathlib import Path

import pytest

import tilegrad as tg
from capped import capped
from text_samples import CORE, FORMATS, KINDS, STREAM, block_yaml, places, with_value, write_neighbours
from tilegrad.files import yaml

FUZZ = int(os.environ.get("TILEGRAD_FUZZ", 1))


def score(path):
    return tg.kernel_residuals("v100", path)


READERS = {"chip": tg.load_accelerator, "recipe": KINDS["recipe"].analyze, "mapping": KINDS["mapping"].analyze}
READERS["table"] = score


def refusals(paths):
    """For each reader and path, the message."""
    messages = []
    for reader, path in paths:
        with pytest.raises(tg.TilegradError) as refusal:
            READERS[reader](path)
        assert not isinstance(refusal.value.__context__, MemoryError)
        messages.append(str(refusal.value))
    return messages


def doubling(first, link):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {link.replace('*', f'*a{n}')}\n" for n in range(28))


def chip(core="", rest=""):
    memory = "{size: 1 MiB, bandwidth: 8 B/cycle}"
    return f"offchip: {memory}\ncores:\n  a: &a {{vector: {{lanes: 4}}, memories: {{m: {memory}}}, {core}}}\n{rest}"


def connections(key, between, count):
    return f"{key}: [&c {{between: [{between}], bandwidth: 1 GB/s}}{', *c' * (count - 1)}]"


HEADER = "m,n,k,dtype,latency_ms"
EVERY_YAML = ("chip", "recipe", "mapping")
PAST_A_LIMIT = {
    "brackets": (EVERY_YAML, lambda: "[" * 10**6, "limit of 32 levels"),
    "indentation": (EVERY_YAML, lambda: "".join(" " * n + "a:\n" for n in range(2000)), "limit of 32 levels"),
    "aliases": (EVERY_YAML, lambda: doubling("[1]", "[*, *]"), "limit of 200,000 values"),
    "merges": (EVERY_YAML, lambda: doubling("{a: 1}", "{<<: [*, *]}"), "limit of 200,000 values"),
    "aliased text": (["mapping"], lambda: f"groups: [&a {'x' * 10**6}{', *a' * 10**5}]", "limit of 200,000 values"),
    "copies": (["chip"], lambda: chip("copies: 1e9"), "limit of 1,024"),
    "groups of copies": (["chip"], lambda: chip("copies: 1000", "  b: *a"), "2,000 cores are over the limit of 1,024"),
    "units": (["chip"], lambda: chip("count: 1e9"), "limit of 1,048,576"),
    "array": (["chip"], lambda: chip("array: {size: 1e6 x 1e6}"), "limit of 4,294,967,296 MACs"),
    "axes": (["chip"], lambda: chip(f"array: {{size: {'1 x ' * 9}1}}"), "limit of 8"),
    "size": (["chip"], lambda: chip().replace("1 MiB", "1e20 B"), "limit of 4,096 PiB"),
    "mesh": (["chip"], lambda: chip("copies: 500", "  b: *a\n" + connections("links", "a, b", 1)), "16,384 channels"),
    "buses": (["chip"], lambda: chip("copies: 1000", connections("buses", "a, offchip", 100)), "limit of 65,536"),
    "one name again": (["chip"], lambda: chip("copies: 1000", connections("buses", "a, " * 20_000, 1)), "twice"),
    "includes": (["chip"], lambda: block_yaml(STREAM | {"cores": dict.fromkeys(range(2000), "a")}), "limit of 1,024"),
    "layers": (["recipe"], lambda: "model: gpt2\nconfig: {layers: 1e9}", "limit of 1,024"),
    "widths": (["recipe"], lambda: f"model: mlp\nconfig: {{hidden: {[8] * 2000}}}", "limit of 1,024"),
    "a dimension": (["recipe"], lambda: "model: mlp\ndims: {batch: 1e15}", "limit of 1,099,511,627,776"),
    "elements": (["recipe"], lambda: "model: resnet\nconfig: {image: 1e9}\ndims: {batch: 1e9}", r"limit of 2\^56"),
    "rank": (["recipe"], lambda: "model: mlp\nconfig: {features: 1e12}\nlora: 1e12", r"limit of 2\^56"),
    "micro-batches": (["recipe"], lambda: "model: mlp\naccumulate: 1e9", "micro-batches .* limit"),
    "rows": (["table"], lambda: HEADER + "\n8,8,8,fp32,1" * 200_000, "limit of 100,000"),
    "columns": (["table"], lambda: HEADER + ",a" * 5000 + "\n8,8,8,fp32,1", "limit of 1,000"),
    "cells": (["table"], lambda: "1," * 3_000_000, "limit of 2,000,000"),
    "kernel": (["table"], lambda: HEADER + "\n1e12,1e12,1e12,fp32,1", r"line 2: .*limit of 2\^56"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_past_a_limit(tmp_path, case):
    readers, text, message = PAST_A_LIMIT[case]
    (tmp_path / "file.yaml").write_text(text())
    for found in capped(refusals, [(reader, tmp_path / "file.yaml") for reader in readers], seconds=5, mebibytes=256):
        assert re.search(message, found)


def test_values_are_counted_while_they_are_read(monkeypatch):
    monkeypatch.setattr(yaml, "MAX_VALUES", 100)
    with pytest.raises(tg.TilegradError, match=r"line 100: .*limit of 100 values"):
        yaml.parse_yaml("- 1\n" * 200 + "not valid: [")


def test_what_is_no_small_file_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.yaml")
    (tmp_path / "folder.yaml").mkdir()
    (tmp_path / "device.yaml").symlink_to(os.devnull)
    with (tmp_path / "huge.yaml").open("wb") as file:
        file.truncate(2**32)
    causes = {"pipe": "a pipe", "folder": "a folder", "device": "a device", "huge": "limit of 32 MiB"}
    paths = [(reader, tmp_path / f"{name}.yaml") for name in causes for reader in READERS]
    for (_, path), message in zip(paths, capped(refusals, paths, seconds=5, mebibytes=256), strict=True):
        assert causes[path.stem] in message


def test_a_pipe_that_a_file_names_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    (tmp_path / "recipe.yaml").write_text("model: pipe.onnx")
    (tmp_path / "chip.yaml").write_text(block_yaml(with_value(STREAM, ("cores", 0), "pipe.onnx")))
    for message in capped(refusals, [(name, tmp_path / f"{name}.yaml") for name in ("recipe", "chip")], seconds=5):
        assert "pipe.onnx" in message


def count_cores(path):
    return len(tg.load_accelerator(path).cores)


def test_a_core_file_is_read_once_however_it_is_named(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "core.yaml").write_text(block_yaml(CORE) + "# padding\n" * 400_000)
    cores = {n: "./" * (n % 20) + "a/../" * (n // 20) + "core.yaml" for n in range(400)}
    bus = {"type": "bus", "cores": list(cores), "bandwidth": 8}
    (tmp_path / "chip.yaml").write_text(block_yaml({"cores": cores, "offchip_core_id": 0, "core_connectivity": [bus]}))
    assert capped(count_cores, tmp_path / "chip.yaml", seconds=5) == 399


@pytest.mark.parametrize("reader", EVERY_YAML)
@pytest.mark.parametrize("tag", ["!!python/object/apply:os.mkdir", "!!python/object/new:pathlib.Path", "!include"])
def test_no_tag_makes_an_object(tmp_path, reader, tag):
    (tmp_path / "file.yaml").write_text(f"name: {tag} ['{tmp_path}/made']")
    with pytest.raises(tg.TilegradError, match=r"line 1: the tag .* is not supported"):
        READERS[reader](tmp_path / "file.yaml")
    assert not (tmp_path / "made").exists()


ODD_NUMBERS = [0, -1, 1, 1, 2, 2, 3, 4, 7, 16, 10**4, 10**6, 2**40, 2**70, 1e-24, 1e-6, 0.5, 1e24, ".nan"]
ODD_VALUES = [None, True, "", "x", "*", "all", "1 B", "é", "a/../b", [], [[]], [0], {}, {"a": 1}, {1: 2}]
ODD_BYTES = [*(bytes([byte]) for byte in b"\0\t\n \"'#%&*!,-.019:;<?[\\]e{|}\xff"), b"<<: ", b"---\n", b"\\U", b"!!"]


def with_mutated_value(data, rng):
    everything = list(places(data))
    numbers = [(where, value) for where, value in everything if str(value)[:1].isdigit()]
    if rng.random() < 0.3 or not numbers:
        value = rng.choice([rng.choice(ODD_VALUES), rng.choice(everything)[1]])
        return with_value(data, rng.choice(everything)[0], value)
    where, old = rng.choice(numbers)
    return with_value(data, where, f"{rng.choice(ODD_NUMBERS)} {str(old).partition(' ')[2]}".strip())


def with_mutated_bytes(content, rng):
    at, other = rng.randrange(len(content)), rng.randrange(len(content))
    inserted = rng.choice([rng.choice(ODD_BYTES), content[other : other + rng.randrange(40)]])
    return content[:at] + inserted + content[at + rng.choice([0, 1, 1, 10, len(content)]) :]


def mutated(kind, seed):
    rng = random.Random(f"{kind} {seed}")
    if kind == "table":
        data = [line.split(",") for line in (FORMATS / "timings_v1.csv").read_text(encoding="utf-8").splitlines()]
    else:
        data = KINDS[kind].data
    by_value = rng.random() < 0.7
    for _ in range(by_value * rng.choice([1, 1, 2])):
        data = with_mutated_value(data, rng)
    if kind == "table":
        text = "\n".join(",".join(map(str, row)) if isinstance(row, list) else str(row) for row in data)
    else:
        text = block_yaml(data)
    return text.encode() if by_value else with_mutated_bytes(text.encode(), rng)


def count_analysed(kind, seeds, folder):
    analysed, path = 0, Path(folder, "mutated.yaml")
    for seed in seeds:
        path.write_bytes(mutated(kind, seed))
        try:
            latency_s = (
                score(path)["predicted_s"].min() if kind == "table" else KINDS[kind].analyze(path).summary["latency_s"]
            )
        except tg.TilegradError:
            continue
        assert 0 < latency_s < float("inf"), seed
        analysed += 1
    return analysed


@pytest.mark.parametrize("kind", [*KINDS, "table"])
def test_a_mutated_file_is_analysed_or_refused(tmp_path, kind):
    write_neighbours(tmp_path)
    rounds = 16 * FUZZ
    assert 0 < capped(count_analysed, kind, range(rounds), tmp_path, seconds=20 * FUZZ) < rounds
