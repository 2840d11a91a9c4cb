"""What a loader and `pcoord data` make of good files."""

import collections
import unittest

from shards import (
    BIN,
    END,
    SHUFFLE,
    TokenCase,
    documents,
    joined,
    llmc,
    megatron_index,
    npy,
    raw,
    windows,
)


class Samples(TokenCase):
    def test_every_format_gives_the_same_windows(self):
        for size, largest in (2, 0xFFFF), (4, 0x7FFFFFFF):
            tokens = [largest - 7 * at for at in range(500)]
            for write, options in (llmc, {}), (npy, {}), (raw, {"token_size": size}):
                self.write("tokens", write(tokens, size))
                for length in 1, 7, 8, 16, 499:
                    samples = self.samples(path="tokens", length=length, **options)
                    self.assertEqual(samples, windows(tokens, length))

    def test_a_text_file_gives_its_bytes(self):
        text = "d\u00e9j\u00e0 vu\r\n".encode() * 9
        self.write("text", text)
        self.assertEqual(self.samples(path="text", length=7, token_size=1), windows([*text], 7))

    def test_shards_are_in_the_order_of_their_bytes_and_a_short_one_gives_nothing(self):
        names = ["10.bin", "9.bin", "B.bin", "a [1].bin", "b.bin", "\u00e9.bin"]
        shards = [[*range(100 * at, 100 * at + n)] for at, n in enumerate([9, 8, 4, 0, 30, 5])]
        for name, tokens in reversed([*zip(names, shards, strict=True)]):
            self.write(f"set/{name}", llmc(tokens))
        self.write("set/.hidden.bin", b"half a download")
        expected = joined(windows(tokens, 4) for tokens in shards)
        self.assertEqual(self.samples(path="set/*.bin", length=4), expected)
        self.assertEqual(self.samples(path="set/[19]*.bin", length=4), expected[:3])
        listed = [(it["path"], it["tokens"]) for it in self.data("set/*")["shards"]]
        self.assertEqual(listed, [(f"set/{n}", len(s)) for n, s in zip(names, shards, strict=True)])
        self.assertEqual(self.data("set/a [1].bin")["tokens"], 0)

    def test_a_shuffle_crosses_shards_and_is_the_same_on_1_to_9_ranks_in_any_mode(self):
        shards = [[*range(1000 * at, 1000 * at + 201)] for at in range(5)]
        for at, tokens in enumerate(shards):
            self.write(f"{at}.npy", npy(tokens))
        runs = []
        for world_size in range(1, 10):
            steps = collections.defaultdict(list)
            options = {"flags": SHUFFLE, "world_size": world_size, "mode": world_size % 3}
            for batch in self.batches(path="*.npy", length=4, **options):
                steps[batch["step"]] = sorted(steps[batch["step"]] + batch["samples"])
            runs.append(steps)
        self.assertEqual(runs, runs[:1] * 9)
        self.assertEqual(sorted(joined(steps.values())), joined(windows(it, 4) for it in shards))
        self.assertEqual({it[0] // 1000 for it in steps[0] + steps[1] + steps[2]}, {*range(5)})

    def test_data_sets_of_different_formats_are_mixed_by_weight(self):
        self.write("a.bin", llmc([0] * 801))
        self.write("b.npy", npy([1] * 201, 4))
        self.write("c.bin", raw([2] * 41))
        self.write("c.idx", megatron_index([41]))
        words = "path=a.bin weight=1 path=b.npy weight=5 path=c weight=2".split()
        counts = collections.Counter()
        for batch in self.batches(*words, length=4, flags=SHUFFLE):
            self.assertEqual(batch["samples"], [[dataset] * 5 for dataset in batch["datasets"]])
            counts.update(batch["datasets"])
            for dataset, weight in enumerate([1, 5, 2]):
                self.assertLess(abs(counts[dataset] - counts.total() * weight / 8), 1)
        self.assertEqual(counts.total(), 260)

    def test_megatron_files_are_found_by_any_of_their_names(self):
        for data, index in ("web.v1.bin", "web.v1.idx"), ("CODE.BIN", "CODE.IDX"):
            self.write(data, raw(range(9)))
            self.write(index, megatron_index([4, 5]))
        (self.folder / "web.v1").mkdir()
        for path in "web.v1", "web.v1.bin", "web.v1.idx", "web.v1.*", "web.v?", "CODE", "CODE.*":
            self.assertEqual(self.samples(path=path, length=4), windows([*range(9)], 4), path)

    def test_boundaries_come_from_a_delimiter_or_an_index(self):
        texts = documents(300, 25)
        lengths = [part for text in texts for part in (len(text) // 2, (len(text) + 1) // 2)]
        self.write("set.bin", raw(joined(texts)))
        self.write("set.idx", megatron_index(lengths, [0, *range(0, 601, 2), 600]))
        self.write("after.npy", npy(joined(texts), 4))
        self.write("before.bin", llmc(joined(text[::-1] for text in texts)))
        for length in 1, 16:
            self.check_boundaries(texts, length, path="set")
            self.check_boundaries(texts, length, path="after.npy", after=END)
            self.check_boundaries([it[::-1] for it in texts], length, path="before.bin", before=END)

    def test_packing_keeps_every_token_and_cuts_only_long_documents(self):
        for count, longest, length in (3000, 40, 63), (200, 900, 15), (1, 1, 8), (500, 3, 1):
            texts = documents(count, longest)
            self.write("set.bin", raw(joined(texts)))
            self.write("set.idx", megatron_index([len(text) for text in texts]))
            self.write("llmc.bin", llmc(joined(texts)))
            samples, padding = self.check_packing(texts, length, path="set")
            by_delimiter = self.check_packing(texts, length, path="llmc.bin", after=END)
            self.assertEqual(by_delimiter, (samples, padding))
            told = self.data("set", "--sequence-length", length, "--pack")
            self.assertEqual((told["samples"], told["padding"]), (samples, padding))
            self.assertTrue(count == 1 or padding < 0.03 * samples * (length + 1))

    def test_data_prints_the_format_shards_tokens_and_documents(self):
        texts = documents(9000, 30)
        tokens = joined(texts)
        self.write("a\x1b[2J\n.bin", llmc(tokens))
        self.write("b.bin", llmc([END, 5, END]))
        for place, counts in ("after", [9000, 2]), ("BEFORE", [9001, 2]):
            told = self.data("*.bin", "--delimiter", END, "--delimiter-place", place)
            self.assertEqual([shard["documents"] for shard in told["shards"]], counts)
        self.assertEqual((told["version"], told["format"], told["token_size"]), (1, "llm.c", 2))
        lines = self.execute(BIN / "pcoord", "data", "*.bin").stdout.splitlines()
        self.assertEqual(
            [" ".join(line.split()) for line in lines],
            [
                "format llm.c, 16-bit tokens",
                "shards 2",
                f"tokens {len(tokens) + 3}",
                "documents not marked: give --delimiter to count them",
                "",
                f"{len(tokens)} tokens a\\u{{1b}}[2J\\n.bin",
                "3 tokens b.bin",
            ],
        )


if __name__ == "__main__":
    unittest.main()
