import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gputex
from gputex import InputError, backends


def test_setting_precedence_is_code_then_environment_then_file(monkeypatch):
    def get_thread_setting():
        return gputex.get_config()["threads"]

    assert get_thread_setting() == 0
    Path("gputex.toml").write_text("threads = 1")
    assert get_thread_setting() == 1
    monkeypatch.setenv("GPUTEX_THREADS", "2")
    assert get_thread_setting() == 2
    gputex.set_config(threads=3)
    with gputex.config_context(threads=4):
        assert get_thread_setting() == 4
        assert ThreadPoolExecutor().submit(get_thread_setting).result() == 3
    assert get_thread_setting() == 3
    gputex.set_config(threads=None)
    assert get_thread_setting() == 2


def test_config_file_accepts_bom_crlf_and_mixed_case(monkeypatch):
    monkeypatch.delenv("GPUTEX_BACKEND")
    Path("gputex.toml").write_bytes(b'\xef\xbb\xbfbackend = "NumPy"\r\n')
    assert gputex.get_config()["backend"] == "numpy"


def test_unknown_backend_raises_input_error():
    with pytest.raises(InputError, match="Unknown backend 'gpu'"):
        gputex.set_config(backend="gpu")


def test_unknown_setting_error_suggests_closest_name():
    with pytest.raises(InputError, match="Unknown setting 'backnd'. Did you mean 'backend'"):
        gputex.set_config(backnd="cuda")


def test_invalid_environment_value_error_names_variable(monkeypatch):
    monkeypatch.setenv("GPUTEX_THREADS", "many")
    with pytest.raises(InputError, match="GPUTEX_THREADS: .*'many'"):
        gputex.get_config()


def test_unknown_setting_in_config_file_error_names_file():
    Path("gputex.toml").write_text("color = 1")
    with pytest.raises(InputError, match="gputex.toml: Unknown setting 'color'"):
        gputex.get_config()


def test_unavailable_cuda_fails_cuda_backend_and_makes_auto_use_cpu(monkeypatch):
    monkeypatch.setattr(backends, "get_cuda_error", lambda: "CuPy is not installed.")
    tile = np.zeros((4, 4), np.uint8)
    with gputex.config_context(backend="cuda"), pytest.raises(gputex.BackendError, match="CuPy"):
        gputex.tile_features(tile)
    with gputex.config_context(backend="auto"):
        assert gputex.tile_features(tile).values.shape == (1, 8)


def test_importing_cli_imports_no_numerical_library():
    module_names = "{'cupy', 'numba', 'sklearn', 'cv2', 'numpy'}"
    script = f"import sys, gputex.cli; assert not {module_names} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_public_name_is_importable_and_callable():
    assert all(callable(getattr(gputex, name)) for name in gputex.__all__)
