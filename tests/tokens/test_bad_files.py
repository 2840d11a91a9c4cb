"""What a loader and `pcoord data` refuse, by file name."""

import os
import struct
import unittest

from shards import BIN, DOCUMENTS, END, PACK, TokenCase, llmc, megatron_index, npy, raw

TOKENS = [*range(20)]


def patched(data, offset, layout, value):
    changed = bytearray(data)
    struct.pack_into(layout, changed, offset, value)
    return changed


class BadFiles(TokenCase):
    def check_refusal(self, done, *parts):
        self.assertEqual((done.returncode, done.stdout), (1, ""), done.stderr)
        for part in parts:
            self.assertIn(part, done.stderr)

    def refuses(self, path, *parts, token_size=None):
        flags = ["--token-size", token_size] if token_size else []
        self.check_refusal(self.execute(BIN / "pcoord", "data", path, *flags), *parts)
        done = self.dump(path=path, length=4, token_size=token_size or 0)
        self.check_refusal(done, "pcoord_loader_create", *parts)

    def test_a_shard_cut_at_any_length_or_too_long_is_refused(self):
        for write in llmc, npy:
            whole = write(TOKENS)
            self.write("0.bin", whole)
            for length in 6, 7, 9, 12, 100, len(whole) - 40, len(whole) - 2, len(whole) - 1:
                self.write("1.bin", whole[:length])
                self.refuses("*.bin", '"1.bin" is truncated')
            self.write("1.bin", whole + b"\0\0")
            self.refuses("*.bin", '"1.bin" is too long')
        self.write("1.bin", b"")
        self.refuses("*.bin", '"1.bin" is empty')
        self.write("raw", raw(TOKENS, 4)[:-2])
        self.refuses("raw", '"raw" is truncated', token_size=4)

    def test_a_wrong_header_is_refused(self):
        for data, message in [
            (patched(llmc(TOKENS), 0, "<i", 20240521), "not the magic number"),
            (b"<html>Not found</html>", "3c68746d6c3e"),
            (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
            (b"PK\3\4 and more", "zip archive"),
            (b"\x93", "not the magic number"),
            (patched(llmc(TOKENS), 4, "<i", 2), "version 2"),
            (patched(npy(TOKENS), 6, "B", 4), "version 4"),
            (npy(TOKENS, descr=">u2"), '">u2"'),
            (npy(TOKENS, 4, descr="<U4"), '"<U4"'),
            (npy(TOKENS, descr=[("a", "<u2")]), "header of an array"),
            (npy(TOKENS, shape=(2**63, 2**63)), "is truncated"),
        ]:
            self.write("odd.bin", data)
            self.refuses("odd.bin", '"odd.bin"', message)

    def test_shards_that_are_not_alike_are_refused(self):
        self.write("0.bin", llmc(TOKENS))
        self.refuses("0.bin", '"0.bin" has tokens of 2 bytes', token_size=4)
        self.refuses("0.bin", '"0.bin" is 3, not 1, 2 or 4', token_size=3)
        self.write("1.bin", llmc(TOKENS, 4))
        self.refuses(
            "*.bin", '"0.bin" is llm.c with tokens of 2', '"1.bin" is llm.c with tokens of 4'
        )
        self.write("1.bin", patched(llmc(TOKENS), 0, "<i", 0))
        self.refuses("*.bin", '"1.bin" is raw', token_size=2)

    def test_an_index_that_disagrees_with_its_data_is_refused(self):
        good = megatron_index([5, 7, 8])
        self.write("set.bin", raw(TOKENS))
        for index, message in [
            (megatron_index([5, 7, 9]), '"set.bin" is truncated'),
            (megatron_index([5, 7]), '"set.bin" is too long'),
            (patched(good, 38, "<i", 6), "sequence 2 starts at byte 24, not 22"),
            (patched(good, 38, "<i", -7), "sequence 2 starts"),
            (patched(good, 46, "<q", 2), "sequence 0 starts at byte 2"),
            (megatron_index([5, 7, 8], [0, 2, 1, 3]), "document 2 starts at sequence 1"),
            (megatron_index([5, 7, 8], [1, 3]), "document 0 starts"),
            (megatron_index([5, 7, 8], [0, 4]), "end after 4 of 3 sequences"),
            (patched(good, 0, "B", 0), "magic number"),
            (patched(good, 9, "<Q", 2), "version 2"),
            (patched(good, 17, "B", 7), "no integer"),
            (patched(good, 18, "<Q", 2**64 - 1), "is truncated"),
            (good[:-1], "is truncated"),
            (good[:20], "is truncated"),
        ]:
            self.write("set.idx", index)
            self.refuses("set", '"set.idx"', message)

    def test_a_megatron_shard_that_lacks_either_file_is_refused(self):
        self.write("0_text.bin", raw(TOKENS))
        self.write("0_text.idx", megatron_index([20]))
        self.write("1_text.bin", raw(TOKENS))
        self.refuses("*_text", '"1_text.bin"', "has no .idx")
        (self.folder / "0_text.bin").unlink()
        self.refuses("*_text", '"0_text.bin": No such file')

    def test_the_middle_of_a_long_index_is_checked_if_it_is_used(self):
        count = 2_200_000
        self.write("set.bin", bytes(2 * count))
        index = megatron_index([1] * count, [0, count])
        self.write("set.idx", patched(index, 34 + 4 * (count // 2), "<i", 2))
        self.check_refusal(
            self.execute(BIN / "pcoord", "data", "set"), f"sequence {count // 2 + 1}"
        )
        self.check_refusal(self.dump(path="set", length=4, flags=DOCUMENTS), "disagrees")
        self.check_refusal(self.dump(path="set", length=4, timeout_ms=0), "not checked in time")
        self.assertEqual(len(self.samples(path="set", length=count // 2)), 1)

    def test_paths_that_lead_to_no_data_are_refused(self):
        self.refuses("nothing/*.bin", 'no file matches "nothing/*.bin"')
        self.refuses("absent", 'no file matches "absent"')
        self.write("set/0.bin", llmc(TOKENS))
        self.refuses("set", '"set" is a folder', '"set/*.bin"')
        self.refuses("**/*.bin", "** would match only one level")
        self.refuses("{set,typo}/*.bin", "no file matches")
        self.check_refusal(self.execute(BIN / "pcoord", "data", "a", "b"), "quote the pattern")
        os.mkfifo(self.folder / "set/1.bin")
        self.refuses("set/*.bin", '"set/1.bin" is not a regular file')
        (self.folder / "link.bin").symlink_to("gone")
        self.refuses("*.bin", '"link.bin": No such file')

    def test_options_that_do_not_suit_the_files_are_refused(self):
        self.write("a.bin", llmc(TOKENS))
        for options, message in [
            ({"weight": -1}, "is -1"),
            ({"weight": "nan"}, "is NaN"),
            ({"weight": "inf"}, "is inf"),
            ({"length": 20}, "the 21 tokens that a sample takes"),
            ({"flags": DOCUMENTS}, "give their delimiter"),
            ({"after": 65536}, "none is the delimiter 65536"),
        ]:
            self.check_refusal(self.dump("path=a.bin", "length=4", **options), '"a.bin"', message)
        rare = self.dump("path=a.bin", "weight=1", "path=./a.bin", "weight=9e-7", length=4)
        self.check_refusal(rare, 'the share of "./a.bin"')

    def test_opening_and_packing_end_at_the_timeout(self):
        for name in "ab":
            self.write(f"{name}.bin", llmc(TOKENS * 100))
        self.check_refusal(self.dump(path="*.bin", length=4, timeout_ms=0), "1 of the 2 shards")
        done = self.dump(path="a.bin", after=END, flags=PACK, length=4, timeout_ms=0)
        self.check_refusal(done, '"a.bin" were packed in time')

    def test_a_token_too_large_for_a_sample_is_an_error(self):
        self.write("wide.npy", npy([1, 2, 1 << 31], 8))
        self.check_refusal(self.dump(path="wide.npy", length=2), '"wide.npy" holds 2147483648')


if __name__ == "__main__":
    unittest.main()
