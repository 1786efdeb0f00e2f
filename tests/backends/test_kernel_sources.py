"""Tests of the constants that both Python and CUDA use, and the loader of kernels/."""

import re
from importlib import import_module
from pathlib import Path

import pytest

import gputex
from gputex.backends.protocols.laws_statistics import LawsStatistic
from gputex.backends.protocols.pair_config import (
    LINEAR_SUMS,
    SUM_SPECS,
    FeaturePlan,
    PairConfig,
    RequiredSums,
    add_dependencies,
)
from gputex.families import Laws

KERNEL_DIRECTORY = Path(gputex.__file__).parent / "kernels"
HEADERS = sorted(
    path.relative_to(KERNEL_DIRECTORY).as_posix() for path in KERNEL_DIRECTORY.rglob("*.cuh")
)


@pytest.fixture
def compiler(shim):
    return import_module("gputex.backends.cuda.compiler")


def test_each_sum_has_a_spec_and_its_enumerator_is_its_bit_index():
    assert set(SUM_SPECS) == set(RequiredSums)
    assert [flag.value for flag in RequiredSums] == [
        1 << index for index in range(len(RequiredSums))
    ]


def test_window_loops_center_every_sum_that_is_indexed_by_sum():
    actual = {flag for flag, spec in LINEAR_SUMS.items() if spec.is_indexed_by_sum}
    assert actual == set(RequiredSums.UP_TO_FOURTH)


def test_add_dependencies_includes_the_inputs_of_derived_sums():
    expected = (
        RequiredSums.PRODUCTS
        | RequiredSums.FIRST
        | RequiredSums.SECOND
        | RequiredSums.SQUARED_DIFFERENCES
        | RequiredSums.INVERSES
    )
    assert add_dependencies(RequiredSums.PRODUCTS | RequiredSums.INVERSES) == expected


def test_laws_statistic_indices_match_the_public_names():
    assert dict(enumerate(Laws().statistics)) == {
        member.value: member.name.lower() for member in LawsStatistic
    }


def test_kernel_file_stems_are_unique():
    stems = [path.stem for path in KERNEL_DIRECTORY.rglob("*.cu")]
    assert len(stems) == len(set(stems)) > 0


@pytest.mark.shim
def test_loader_defines_only_the_shared_macros_that_a_source_uses(compiler):
    options = compiler.load_kernel("power_sums", "compute_power_sums").options
    assert set(options) == {"--std=c++17", "-DWARP_SIZE=32", "-DUNREACHABLE=2147483647"}


@pytest.mark.shim
def test_loader_inlines_each_header_once(compiler):
    source = compiler.load_kernel("pair_features", "compute_haralick_features").code
    paths = re.findall(r'#line 1 "(.+)"', source)
    assert paths.count("common/common.cuh") == 1
    assert len(paths) == len(set(paths))


@pytest.mark.shim
@pytest.mark.parametrize("header", HEADERS)
def test_header_includes_its_dependencies(compiler, header):
    macros = {
        **compiler.SHARED_MACROS,
        **dict.fromkeys(["GROW_HORIZONTALLY", "GROW_VERTICALLY", "GROW_DIAGONALLY"], 1),
        **{"ORIENTATION_COUNT": 8, "MASK_WIDTH": 3, "SCAN_LINE_COUNT": 3},
        **dict.fromkeys(["COMPONENT_COUNT", "HAS_MASK", "USES_SHARED_WORKSPACE"], 1),
    }
    family = header.split("/")[0]
    if family == "haralick" or "window" in header:
        macros.update(get_haralick_macros(is_window="window" in header))
    options = ("--std=c++17", "-w", *(f"-D{name}={value}" for name, value in macros.items()))
    source = compiler._expand_includes(header, set())
    assert import_module("shim.builds").compile_for_gpu(source, options, "sm_90")


def get_haralick_macros(is_window):
    """Return the macros that the launchers pass to the window kernel or to the tile kernel."""
    plan = FeaturePlan(PairConfig(8, ((0, 1),)), (("contrast", False),))
    if is_window:
        config = import_module(
            "gputex.backends.cuda.haralick.window_features"
        )._create_launch_config(0, plan, 5, 5, 65536)
    else:
        config = import_module("gputex.backends.cuda.haralick.tile_features")._create_launch_config(
            plan, 8, 8, 65536, False
        )
    return dict(option.removeprefix("-D").split("=") for option in config.kernel.options[1:])
