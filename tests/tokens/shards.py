"""Writes token files, reads them through a loader, and says what it should have given."""

import itertools
import json
import os
import random
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

BIN = Path(os.environ["PCOORD_BUILD"]) / "bin"
SHUFFLE, DOCUMENTS, PACK = 256, 2048, 4096
END = 0x0101


def raw(tokens, size=2):
    return b"".join(token.to_bytes(size, "little") for token in tokens)


def llmc(tokens, size=2):
    magic = (20240520, 1) if size == 2 else (20240801, 7)
    return struct.pack("<3i", *magic, len(tokens)).ljust(1024, b"\0") + raw(tokens, size)


def npy(tokens, size=2, descr=None, shape=None):
    shape = shape or (len(tokens),)
    text = repr({"descr": descr or f"<u{size}", "fortran_order": False, "shape": shape})
    return b"\x93NUMPY\1\0v\0" + text.ljust(117).encode() + b"\n" + raw(tokens, size)


def megatron_index(lengths, bounds=None):
    count = len(lengths)
    bounds = bounds or range(count + 1)
    offsets = [2 * end for end in itertools.accumulate(lengths, initial=0)][:-1]
    layout = f"<9sQBQQ{count}i{count}q{len(bounds)}q"
    return struct.pack(layout, b"MMIDIDX", 1, 8, count, len(bounds), *lengths, *offsets, *bounds)


def documents(count, longest, seed=0):
    """Each ends with END, whose bytes also lie across other tokens."""
    draw = random.Random(seed)
    words = [0x0100, 0x0001, 0xFFFF, *range(300, 400)]
    return [[*draw.choices(words, k=draw.randrange(longest)), END] for _ in range(count)]


def joined(lists):
    return list(itertools.chain.from_iterable(lists))


def windows(tokens, length):
    return [tokens[at : at + length + 1] for at in range(0, len(tokens) - length, length)]


class TokenCase(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def write(self, name, data):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_bytes(data)

    def execute(self, *command):
        words = [str(word) for word in command]
        return subprocess.run(words, cwd=self.folder, capture_output=True, text=True, timeout=60)

    def dump(self, *words, **options):
        options = (f"{name}={value}" for name, value in options.items())
        return self.execute(BIN / "token_dump", *words, *options)

    def batches(self, *words, **options):
        done = self.dump(*words, **options)
        self.assertEqual(done.returncode, 0, done.stderr)
        batches = [json.loads(line) for line in done.stdout.splitlines()]
        for batch in batches:
            tokens, size = batch["tokens"], options["length"] + 1
            batch["samples"] = [tokens[at : at + size] for at in range(0, len(tokens), size)]
        return batches

    def samples(self, **options):
        return joined(batch["samples"] for batch in self.batches(**options))

    def data(self, *words):
        done = self.execute(BIN / "pcoord", "data", "--json", *words)
        self.assertEqual(done.returncode, 0, done.stderr)
        return json.loads(done.stdout)

    def check_offsets(self, batch, length, starts):
        """`starts` has, for each sample, the places in it where documents start."""
        inside = (length * row + at for row, it in enumerate(starts) for at in it if at < length)
        expected = sorted({*inside, *range(0, length * len(starts) + 1, length)})
        self.assertEqual(batch["offsets"], expected)
        lengths = [b - a for a, b in itertools.pairwise(expected)]
        self.assertEqual(batch["longest"], max(lengths, default=0))

    def check_boundaries(self, texts, length, **options):
        """Of one shard."""
        starts = set(itertools.accumulate(map(len, texts)))
        batches = self.batches(length=length, flags=DOCUMENTS | SHUFFLE, world_size=3, **options)
        expected = windows(joined(texts), length)
        self.assertEqual(sorted(joined(it["indices"] for it in batches)), [*range(len(expected))])
        for batch in batches:
            self.assertEqual(batch["samples"], [expected[index] for index in batch["indices"]])
            firsts = (index * length for index in batch["indices"])
            inside = [[at for at in range(length) if first + at in starts] for first in firsts]
            self.check_offsets(batch, length, inside)

    def check_packing(self, texts, length, **options):
        """Returns the samples and their padding."""
        pieces, samples, padding = [], 0, 0
        for batch in self.batches(length=length, flags=PACK | SHUFFLE, world_size=2, **options):
            lens, starts = [size // 4 for size in batch["lens"]], []
            for sample, used in zip(batch["samples"], lens, strict=True):
                self.assertEqual(sample[used:], [0] * (length + 1 - used))
                cuts = sorted({0, used, *(at + 1 for at in range(used) if sample[at] == END)})
                pieces += [sample[a:b] for a, b in itertools.pairwise(cuts)]
                starts.append(cuts)
            self.check_offsets(batch, length, starts)
            self.assertEqual(batch["padding"], len(batch["tokens"]) - sum(lens))
            samples, padding = samples + len(lens), padding + batch["padding"]
        size = length + 1
        expected = [text[at : at + size] for text in texts for at in range(0, len(text), size)]
        self.assertEqual(sorted(pieces), sorted(expected))
        return samples, padding
