"""A loader reads what the real tools write."""

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from shards import BIN, TokenCase, documents, joined, windows

TEXTS = documents(400, 50)


class Megatron(TokenCase):
    def build(self, name, texts, dtype=np.uint16, multimodal=False):
        """Each document has two sequences."""
        builder = IndexedDatasetBuilder(f"{self.folder}/{name}.bin", dtype, multimodal)
        for text in texts:
            builder.add_document(text, [1, len(text) - 1], [0, 1] if multimodal else None)
        builder.finalize(f"{self.folder}/{name}.idx")

    def test_each_type_gives_its_tokens_and_documents(self):
        for dtype, multimodal in (np.uint16, False), (np.int32, True), (np.int64, False):
            self.build("set", TEXTS, dtype, multimodal)
            self.check_boundaries(TEXTS, 32, path="set")
            self.check_packing(TEXTS, 32, path="set")

    def test_merged_shards_are_described_as_megatron_reads_them(self):
        self.build("0", TEXTS[:150])
        self.build("1", TEXTS[150:])
        merged = IndexedDatasetBuilder(f"{self.folder}/all.bin", np.uint16)
        for part in "01":
            merged.add_index(f"{self.folder}/{part}")
        merged.finalize(f"{self.folder}/all.idx")
        theirs = IndexedDataset(f"{self.folder}/all")
        for path in "all", "[01]":
            told = self.data(path)
            self.assertEqual(told["format"], "megatron")
            self.assertEqual(told["tokens"], theirs.sequence_lengths.sum())
            self.assertEqual(told["documents"], len(theirs.document_indices) - 1)
        self.check_boundaries(TEXTS, 100, path="all")


class NumPy(TokenCase):
    def test_every_integer_type_shape_and_version_is_read(self):
        for dtype in "u1", "u2", "i2", "u4", "i4", "u8", "i8":
            tokens = [token % min(np.iinfo(dtype).max, 1 << 31) for token in joined(TEXTS)[:600]]
            for shape, version in ((600,), (1, 0)), ((20, 30), (2, 0)), ((2, 1, 300), (3, 0)):
                with open(self.folder / "tokens.npy", "wb") as file:
                    np.lib.format.write_array(file, np.array(tokens, dtype).reshape(shape), version)
                self.assertEqual(self.samples(path="tokens.npy", length=19), windows(tokens, 19))

    def test_tofile_and_ignored_labels_are_read(self):
        labels = [5, -100, -100, 7]
        np.array(labels, np.int32).tofile(self.folder / "raw")
        np.save(self.folder / "wide.npy", labels)
        self.assertEqual(self.samples(path="raw", token_size=4, length=3), [labels])
        self.assertEqual(self.samples(path="wide.npy", length=3), [labels])

    def test_other_arrays_are_refused(self):
        for array, message in [
            (np.zeros(9, np.float32), '"<f4"'),
            (np.zeros(9, ">u2"), '">u2"'),
            (np.zeros(9, object), '"|O"'),
            (np.zeros((3, 4), np.uint16).T, "Fortran"),
            (np.zeros(9, [("a", np.uint16)]), "array of numbers"),
        ]:
            np.save(self.folder / "odd.npy", array)
            done = self.execute(BIN / "pcoord", "data", "odd.npy")
            self.assertEqual(done.returncode, 1)
            self.assertRegex(done.stderr, f'"odd.npy" .*{message.replace("|", ".")}')
