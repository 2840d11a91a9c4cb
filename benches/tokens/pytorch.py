"""PyTorch's DataLoader over numpy.memmap: `FILE WORKERS`, or `FILE make` to write the file."""

import sys
import time

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader

HEADER_BYTES, LENGTH, BATCH = 1024, 1024, 64
TOKENS = 1 << 29
SAMPLES = 1 << 16


def token_at(place: NDArray[np.int64]) -> NDArray[np.uint16]:
    return (place + (place >> 16) * 77).astype(np.uint16)


class Windows:
    def __init__(self, path: str) -> None:
        self.tokens = np.memmap(path, np.uint16, "r", HEADER_BYTES)

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // LENGTH

    def __getitem__(self, index: int) -> torch.Tensor:
        window = self.tokens[index * LENGTH : (index + 1) * LENGTH + 1]
        return torch.from_numpy(window.astype(np.int32))


def measure(path: str, workers: int) -> None:
    """Starts the clock when the order is drawn and the workers are up."""
    batches = iter(DataLoader(Windows(path), BATCH, shuffle=True, num_workers=workers))
    for count in SAMPLES // 8, SAMPLES:
        began = time.perf_counter()
        for _ in range(count // BATCH):
            tokens = next(batches).numpy()
            assert ((tokens[:, 0] + LENGTH - 1).astype(np.uint16) == tokens[:, LENGTH - 1]).all()
    print("rate", SAMPLES / (time.perf_counter() - began))


def make(path: str) -> None:
    with open(path, "wb") as file:
        np.array([20240520, 1, TOKENS] + [0] * 253, np.int32).tofile(file)
        for first in range(0, TOKENS, 1 << 24):
            token_at(np.arange(first, first + (1 << 24))).tofile(file)


if __name__ == "__main__":
    torch.set_num_threads(1)
    path, argument = sys.argv[1:]
    if argument == "make":
        make(path)
    else:
        measure(path, int(argument))
