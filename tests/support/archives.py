"""Takes saved results and checkpoints apart, and spoils them at random."""

import json
import zipfile

import numpy as np

_ODD_VALUES = (
    None, True, False, 0, 1, -1, 2, 2**31, 2**62 - 1, 2**63, 10**400, 0.5, 1e-320, 1e30, 1e308, float("nan"),
    float("inf"), "", "x", "<b>{0}", "\ud800", "int8", "int64", "float64", "bool", "object", [], [0], [[]], ["x"], {},
    {"x": 1},
)  # fmt: skip


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def edit_manifest(path, **fields):
    members = members_of(path)
    return rewrite(path, members | {"manifest.json": json.dumps(json.loads(members["manifest.json"]) | fields)})


def mutated_bytes(content, random):
    """Both ends are favoured, as that is where the headers are."""
    content = bytearray(content)
    for _ in range(random.randint(1, 3)):
        at = int(random.betavariate(0.4, 0.4) * len(content))
        replacement = random.choice([b"", b"\xff" * 4, bytes(4), random.randbytes(1), random.randbytes(1)])
        content[at : at + (len(replacement) or random.choice([1, 8, len(content)]))] = replacement
    return bytes(content)


def mutated_json(content, random):
    """One value replaced, dropped or repeated, at any depth."""
    parent = record = json.loads(content)
    while True:
        key = random.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and random.random() < 0.85):
            break
        parent = parent[key]
    if (draw := random.random()) < 0.15:
        del parent[key]
    elif draw < 0.3:
        parent[key] = random.choice(list(parent.values()) if isinstance(parent, dict) else parent)
    else:
        parent[key] = random.choice(_ODD_VALUES)
    return json.dumps(record).encode()


def mutate_archive(source, target, random):
    """Most mutants keep a sound zip around them, so that they get past its checksums."""
    members, draw = members_of(source), random.random()
    name = random.choice([name for name in members if name != "manifest.json"])
    if draw < 0.2:
        target.write_bytes(mutated_bytes(source.read_bytes(), random))
        return target
    if draw < 0.65:
        members["manifest.json"] = mutated_json(members["manifest.json"], random)
    elif draw < 0.7:
        del members[name]
    elif draw < 0.8:
        members[name] = random.choice(list(members.values()))
    elif members[name]:
        values = np.frombuffer(members[name], np.uint8).copy()
        at = random.randrange(len(values))
        values[at : at + random.choice([1, 8, len(values)])] = random.choice([0, 1, 0x7F, 0x80, 0xFF])
        members[name] = values.tobytes()
    return rewrite(target, members)
