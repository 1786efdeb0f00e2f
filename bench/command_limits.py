"""The bottleneck of each row of `commands.py`, without gputex: decoding, reading or writing."""

import os
import time

import cv2
import numpy as np

BLOCK_BYTES = 16 << 20


def initialize_worker(barrier):
    cv2.setNumThreads(1)
    barrier.wait()


def decode_image(content):
    if cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED) is None:
        raise ValueError(f"OpenCV cannot decode an image of {len(content)} bytes.")


def decode_directory(directory):
    for entry in os.scandir(directory):
        with open(entry.path, "rb", buffering=0) as file:
            decode_image(file.read())


def decode_segments(path, byte_ranges):
    with open(path, "rb", buffering=0) as file:
        for offset, byte_count in byte_ranges:
            decode_image(os.pread(file.fileno(), byte_count, offset))


def read_blocks(path, offsets):
    buffer = bytearray(BLOCK_BYTES)
    with open(path, "rb", buffering=0) as file:
        for offset in offsets:
            file.seek(offset)
            file.readinto(buffer)


def time_sequential_write(path, byte_count):
    """Return the time in seconds to write `byte_count` random bytes to `path`, with fsync."""
    block = memoryview(np.random.default_rng(0).bytes(BLOCK_BYTES))
    start = time.perf_counter()
    with open(path, "wb") as file:
        for offset in range(0, byte_count, BLOCK_BYTES):
            file.write(block[: byte_count - offset])
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    path.unlink()
    return seconds
