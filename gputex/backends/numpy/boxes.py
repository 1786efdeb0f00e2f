"""Finds the bounding boxes of labeled objects, and copies boxes into stacks.

CUDA implementation: kernels/boxes/boxes.cu.
"""

import numpy as np

from gputex.backends.base import Array, GatherSource
from gputex.backends.numpy.compiler import as_read_only, compile_inline, compile_kernel
from gputex.backends.numpy.edges.bits import find_lowest_set_bit, pack_bits
from gputex.backends.protocols.box_hashing import HASH_MULTIPLIER, find_boxes_by_hashing


def gather_boxes(
    source: GatherSource, boxes: Array, shape: tuple[int, int, int]
) -> tuple[Array, ...]:
    stack_shape = (len(boxes), len(source.pixels), *shape)
    unsigned_dtype = f"u{source.pixels.itemsize}"
    pixels, valid = np.zeros(stack_shape, unsigned_dtype), np.zeros(stack_shape, np.bool_)
    _copy_boxes(
        as_read_only(source.pixels.view(unsigned_dtype)),
        as_read_only(np.empty((0,) * 4, np.bool_) if source.valid is None else source.valid),
        as_read_only(np.empty((0,) * 3, np.uint32) if source.labels is None else source.labels),
        np.ascontiguousarray(boxes),
        pixels,
        valid,
    )
    return pixels.view(source.pixels.dtype), valid


def find_boxes(labels: Array) -> Array:
    return find_boxes_by_hashing(np, as_read_only(labels), _hash_runs)


@compile_inline
def _copy_boxes(
    pixels: Array, valid: Array, labels: Array, boxes: Array, out: Array, out_valid: Array
) -> None:
    for index in range(len(boxes)):
        box = boxes[index]
        left, width, label = box[2], box[5], np.uint64(box[6])
        for channel in range(len(pixels)):
            for z in range(box[3]):
                for y in range(box[4]):
                    slice_index, row = box[0] + z, box[1] + y
                    source = pixels[channel, slice_index, row, left:]
                    target = out[index, channel, z, y]
                    target_valid = out_valid[index, channel, z, y]
                    if len(labels):
                        row_labels = labels[slice_index, row, left:]
                        for x in range(width):
                            target[x], target_valid[x] = source[x], row_labels[x] == label
                    else:
                        for x in range(width):
                            target[x], target_valid[x] = source[x], True
                    if len(valid):
                        source_valid = valid[channel, slice_index, row, left:]
                        for x in range(width):
                            target_valid[x] &= source_valid[x]


@compile_kernel
def _hash_runs(
    labels: Array, keys: Array, extents: Array, pixel_counts: Array, used_slot_count: Array
) -> None:
    slot_mask = np.uint64(len(keys) - 1)
    hash_shift = np.uint64(64 - find_lowest_set_bit(np.uint64(len(keys))))
    slice_count, row_count, column_count = labels.shape
    run_end_flags = np.zeros(
        column_count + -column_count % 64, np.uint8
    )  # 1 at the last pixel of each run
    run_end_flags[column_count - 1], flag_words = 1, run_end_flags.view(np.uint64)
    for z in range(slice_count):
        for y in range(row_count):
            row_labels, next_labels, next_start = labels[z, y], labels[z, y, 1:], 0
            for x in range(column_count - 1):
                run_end_flags[x] = row_labels[x] != next_labels[x]
            for word_start in range(0, column_count, 64):
                end_bits = pack_bits(flag_words[word_start // 8 :])
                while end_bits:
                    left, right = next_start, word_start + find_lowest_set_bit(end_bits)
                    end_bits = end_bits & (end_bits - np.uint64(1))
                    next_start, label = right + 1, row_labels[right]
                    if not label:
                        continue
                    slot = np.uint64(label) * np.uint64(HASH_MULTIPLIER) >> hash_shift
                    while keys[slot] and keys[slot] != label:
                        slot = (slot + np.uint64(1)) & slot_mask
                    used_slot_count[0] += not keys[slot]
                    if 2 * used_slot_count[0] > len(keys):
                        return
                    keys[slot], slot_extents = label, extents[slot]
                    run_extents: Array = (-z, -y, -left, z, y, right)
                    for side, extent in enumerate(run_extents):
                        slot_extents[side] = max(slot_extents[side], extent)
                    pixel_counts[slot] += np.uint64(next_start - left)
