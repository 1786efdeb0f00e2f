"""Inputs, manifests and models at URLs, on HTTP and S3 servers on the loopback interface."""

import io
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import threading
import traceback
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_array_equal
from object_server import ObjectServer
from pandas.testing import assert_frame_equal

import gputex
from gputex.io import storage
from gputex.io.entries import InputEntry
from gputex.io.formats.base import ReadOptions
from gputex.io.remote import clients
from gputex.io.sources import FileListing, list_labeled_files
from gputex.jobs.reading.scene_reader import open_stack

FEATURE_OPTIONS = ("--recipe", "recipe.toml")


@pytest.fixture(autouse=True)
def _prepare_directory(monkeypatch, class_directories):
    monkeypatch.setenv("GPUTEX_THREADS", "1")
    monkeypatch.setattr(clients, "RETRY_DELAYS_SECONDS", (0, 0, 0))
    shutil.copytree(class_directories, "root/bucket/tiles")
    Path("recipe.toml").write_text(
        '[[families]]\nkind = "haralick"\n[classifier]\nkind = "gaussian"'
    )


@pytest.fixture
def http_server():
    with ObjectServer("root") as server:
        yield server


@pytest.fixture
def s3_server(monkeypatch):
    """Configure dummy credentials and the loopback endpoint before any client exists."""
    with ObjectServer("root", is_s3=True) as server:
        for name in list(os.environ):
            if name.upper().startswith(("AWS_", "FSSPEC_")) or name.upper().endswith("_PROXY"):
                monkeypatch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": server.url,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_MAX_ATTEMPTS": "1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "FSSPEC_CONFIG_DIR": os.getcwd(),
        }.items():
            monkeypatch.setenv(name, value)
        import fsspec
        import s3fs

        monkeypatch.setattr(fsspec.config, "conf", {})
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": server.url})
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(params=["http", "s3"])
def bucket(request):
    """Return a server, and the URL of root/bucket, with credentials."""
    server = request.getfixturevalue(f"{request.param}_server")
    location = "bucket" if server.is_s3 else f"{server.address}/bucket"
    return server, f"{request.param}://SECRET-user:SECRET%2Fpassword@{location}"


@pytest.fixture
def model(texture_tiles):
    classifier = gputex.HistogramClassifier().fit(*texture_tiles[:2])
    classifier.save("root/bucket/model.npz")
    return classifier


def list_tile_names():
    paths = Path("root/bucket").glob("tiles/*/*")
    return sorted(path.relative_to("root/bucket").as_posix() for path in paths)


def assert_no_secret_in_files():
    for path in filter(Path.is_file, Path().rglob("*")):
        if path.parts[0] != "root":
            assert b"SECRET" not in os.fsencode(path) + path.read_bytes(), path
            if path.suffix == ".parquet":  # compressed
                assert "SECRET" not in pd.read_parquet(path).to_csv(), path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://user:SECRET@host:8443/a.zip", "https://host:8443/a.zip"),
        ("https://SECRET@host/a.zip#SECRET", "https://host/a.zip"),
        ("https://user:SE@CRET@host/a.zip", "https://host/a.zip"),
        ("https://user:SE#C?R/ET@host/a.zip", "https://host/a.zip"),
        ("s3://KEY:SEC/RET+@bucket/a.zip", "s3://bucket/a.zip"),
        ("s3://KEY:12/SECRET@bucket/a@2x.png", "s3://bucket/a@2x.png"),
        ("HTTP://host:80/a@2x.png?X-Amz-Signature=SECRET&e=1", "http://host:80/a@2x.png"),
        ("http://host:80?user=a@SECRET", "http://host:80"),
        ("https://host/image?id=7&jwt=SECRET", "https://host/image?id=7"),
        ("http://[::1]:80/a@b.png", "http://[::1]:80/a@b.png"),
        ("abfs://container@account.example/a?sig=SECRET", "abfs://container@account.example/a"),
        ("file:///data/a%20b.png", "/data/a b.png"),
        ("tiles/a@b?c://d.png", "tiles/a@b?c://d.png"),
    ],
)
def test_parsed_path_has_no_credentials(text, expected):
    path = storage.parse_path(text)
    assert path == f"{path}" == str(path) == pickle.loads(pickle.dumps(path)) == expected


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_random_reads_equal_those_of_a_local_file(http_server, rng, supports_ranges):
    http_server.supports_ranges = supports_ranges
    Path("root/data").write_bytes(content := rng.bytes(3_500_000))
    expected = io.BytesIO(content)
    with storage.open_file(storage.parse_path(f"{http_server.url}/data")) as file:
        for _ in range(40):
            offset, byte_count = int(rng.integers(3_600_000)), int(2 ** rng.uniform(0, 22))
            assert file.seek(offset) == expected.seek(offset)
            for _ in range(2):
                assert file.read(byte_count) == expected.read(byte_count)
    assert supports_ranges or http_server.sent_bytes == len(content)


def test_large_file_requires_range_requests(http_server, monkeypatch, rng):
    monkeypatch.setattr(clients, "_MAX_UNRANGED_BYTES", 1 << 20)
    Path("root/data").write_bytes(content := rng.bytes(3 << 20))
    file = storage.open_file(storage.parse_path(f"{http_server.url}/data"))
    file.seek(2 << 20)
    assert file.read(100) == content[2 << 20 :][:100]
    http_server.supports_ranges = False
    file.seek(1 << 19)
    with pytest.raises(gputex.RemoteError, match="does not support range requests"):
        file.read(100)


def test_directory_and_manifest_equal_the_local_directory(bucket):
    server, url = bucket
    for index, name in enumerate(["tiles/a b+é%41&/x y", "tiles/a b+é%41&/z"]):
        Path("root/bucket", name).mkdir(parents=True)
        Path("root/bucket", name, "#1?.png").write_bytes(bytes([index]))
    expected = list_labeled_files(Path("root/bucket/tiles"))
    rows = {
        "path": [f"../{path.removeprefix('root/bucket/')}" for path in expected.paths],
        "label": expected.labels,
    }
    Path("root/bucket/lists").mkdir()
    pd.DataFrame(rows | {"group": expected.groups}).to_parquet("root/bucket/lists/a.parquet")
    for name in ("tiles", "lists/a.parquet"):
        files = list_labeled_files(f"{url}/{name}")
        assert (files.labels, files.groups) == (expected.labels, expected.groups)
        contents = [entry.open().read() for entry in files.entries.prefetch_entries()]
        assert contents == [Path(path).read_bytes() for path in expected.paths]
    expected_user = "SECRET-user" + ("" if server.is_s3 else ":SECRET/password")
    assert {request.user for request in server.requests} == {expected_user}


def test_classify_gives_the_rows_of_local_files(bucket, model, run_command):
    server, url = bucket
    Path("root/bucket/tiles/brick/corrupt.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    faults = {f"/bucket/{list_tile_names()[7]}": 503}
    server.get_fault = lambda request: (
        faults.pop(request.path, None) if request.method == "GET" else None
    )
    message = run_command("classify", f"{url}/model.npz", f"{url}/tiles", status=3)
    table = pd.read_csv("labels.csv")
    names = list_tile_names()
    assert table.path.tolist() == [f"{storage.parse_path(url)}/{name}" for name in names]
    assert table.error.notna().tolist() == ["corrupt" in name for name in names]
    tiles = [cv2.imread(f"root/bucket/{name}", 0) for name in names if "corrupt" not in name]
    assert_array_equal(table.label[table.error.isna()], model.predict(np.stack(tiles)))
    assert not faults and "SECRET" not in message
    assert_no_secret_in_files()


def test_expired_signature_stops_the_job_and_a_new_one_resumes_it(http_server, model, run_command):
    names = list_tile_names()
    url = f"{http_server.url}/bucket"
    http_server.get_fault = lambda request: (
        403 if request.query != "sig=SECRET%2f1" or request.path.endswith(names[-1]) else None
    )
    arguments = ["classify", "root/bucket/model.npz", "--json", "summary.json"]
    message = run_command(*arguments, f"{url}/tiles/?sig=SECRET%2f1", status=1)
    assert f"Cannot read {url}/{names[-1]}: HTTP status 403. Check that the cred" in message
    assert "The completed rows are saved" in message and "SECRET" not in message
    assert not Path("labels.csv").exists()
    assert_no_secret_in_files()

    http_server.get_fault = lambda request: None if request.query == "sig=SECRET2" else 403
    http_server.requests.clear()
    assert "Resumed an earlier run" in run_command(*arguments, f"{url}/tiles/?sig=SECRET2")
    downloads = [request for request in http_server.requests if request.method == "GET"]
    assert len(downloads) < len(names) / 2
    tiles = np.stack([cv2.imread(f"root/bucket/{name}", 0) for name in names])
    assert_array_equal(pd.read_csv("labels.csv").label, model.predict(tiles))
    assert_no_secret_in_files()


def test_evaluate_reads_signed_urls_from_a_local_manifest(http_server, model, run_command):
    urls = [f"{http_server.url}/bucket/{name}" for name in list_tile_names()[::4]]
    signed_urls = [f"{url}?sig=SECRET{Path(url).stem}" for url in urls]
    labels = [Path(url).parent.name for url in urls]
    pd.DataFrame({"path": signed_urls, "label": labels}).to_csv("root/manifest.csv")
    http_server.get_fault = lambda request: (  # as with a URL that is signed for GET
        None
        if (request.method, request.query) == ("GET", f"sig=SECRET{Path(request.path).stem}")
        else 403
    )
    output = run_command(
        "evaluate",
        "root/manifest.csv",
        f"--model={http_server.url}/bucket/model.npz?sig=SECRETmodel",
        *("--group-column", "path", "--json", "summary.json", "-o", "report"),
    )
    assert pd.read_csv("report/predictions.csv").path.tolist() == urls
    assert "SECRET" not in output
    assert_no_secret_in_files()


@pytest.mark.parametrize("fault", [503, "truncate"])
def test_request_is_retried_and_then_raises_without_credentials(bucket, model, fault):
    server, url = bucket
    if server.is_s3:
        storage.stat_file(storage.parse_path(f"{url}/model.npz"))
        for file_system in sys.modules["s3fs"].S3FileSystem._cache.values():
            file_system.retries = 1  # its own retries take seconds
    faults = [fault] * 3
    server.get_fault = lambda request: faults.pop() if faults and request.method == "GET" else None
    assert_array_equal(gputex.load_model(f"{url}/model.npz").classes_, model.classes_)
    faults += [fault] * 4
    with pytest.raises(gputex.RemoteError, match="model.npz after 4 attempts") as error_info:
        gputex.load_model(f"{url}/model.npz")
    assert "SECRET" not in "".join(traceback.format_exception(error_info.value))
    assert error_info.value.__context__ is None


def test_error_that_a_parser_suppresses_is_raised(http_server):
    file = storage.open_file(storage.parse_path(f"{http_server.url}/bucket/{list_tile_names()[0]}"))
    http_server.get_fault = lambda request: 500
    with pytest.raises(gputex.RemoteError, match="HTTP status 500"), file, suppress(Exception):
        file.read()


def test_open_archive_is_not_reused_with_expired_credentials(http_server):
    with zipfile.ZipFile("root/a.zip", "w") as zip_file:
        for index in range(2):
            zip_file.writestr(f"{index}.png", bytes([index]) * (2 << 20))
    for index, query in enumerate(["sig=1", "sig=2"]):
        http_server.get_fault = lambda request, query=query: None if request.query == query else 403
        entry = FileListing([f"{http_server.url}/a.zip?{query}"]).list_until()[index]
        assert entry.open().read() == bytes([index]) * (2 << 20)


def test_manifest_and_label_file_refer_to_remote_containers(bucket, run_command):
    url = bucket[1]
    tiles = np.arange(3 * 64, dtype=np.uint8).reshape(3, 8, 8)
    np.savez("root/bucket/a.npz", x=tiles)
    np.save("root/bucket/y.npy", ["a", "a", "a"])
    with zipfile.ZipFile("root/bucket/b.zip", "w") as zip_file:
        zip_file.writestr("1.png", cv2.imencode(".png", tiles[1])[1].tobytes())
    text = "path,label,index\n{0}a.npz,x,2\n{0}b.zip/1.png,y,0\n"
    Path("root/bucket/relative.csv").write_text(text.format(""))
    Path("absolute.csv").write_text(text.format(f"{url}/"))
    for manifest in ("absolute.csv", f"{url}/relative.csv"):
        np.testing.assert_array_equal(list(gputex.open_dataset(manifest)), tiles[[2, 1]])
    message = run_command("train", f"{url}/a.npz", "--labels", f"{url}/y.npy", status=1)
    assert "at least" in message and "classes" in message


def test_login_page_is_not_read_as_an_image(http_server):
    http_server.get_fault = lambda request: "login" if request.path != "/" else None
    with pytest.raises(gputex.RemoteError, match="redirects to a web page"):
        FileListing([f"{http_server.url}/bucket/{list_tile_names()[0]}"])


@pytest.mark.parametrize(
    ("shape", "channel_axis"),
    [
        ((600, 900), None),
        ((3, 600, 900), 0),
        ((90, 80, 70), None),
        ((90, 3, 80, 70), 1),
        ((90, 80, 70, 3), -1),
    ],
)
def test_npy_stack_is_read_in_parts(http_server, rng, shape, channel_axis):
    np.save("root/a.npy", rng.random(shape))
    entry = FileListing([f"{http_server.url}/a.npy"]).list_until()[0]
    options, key = ReadOptions(channel_axis=channel_axis), np.s_[0:2, 5:20, 7:30]
    with ExitStack() as resources:
        expected = open_stack(InputEntry("root/a.npy"), options, resources)
        stack = open_stack(entry, options, resources)
        assert (stack.shape, stack.itemsize) == (expected.shape, expected.itemsize)
        assert_array_equal(stack[key], expected[key], strict=True)
        assert http_server.sent_bytes < expected.nbytes / 2
        assert_array_equal(stack[0], expected[0], strict=True)


def test_manifest_mixes_local_paths_and_urls(http_server):
    names = list_tile_names()[:5]
    prefixes = ["root", http_server.url, "root", "root", http_server.url]
    paths = [f"{prefix}/bucket/{name}" for prefix, name in zip(prefixes, names, strict=True)]
    pd.DataFrame({"path": paths, "label": "a"}).to_csv("manifest.csv")
    entries = list_labeled_files(Path("manifest.csv")).entries.prefetch_entries()
    for entry, name in zip(entries, names, strict=True):
        with entry.open() as file:
            assert file.read() == Path("root/bucket", name).read_bytes()
    Path("root/bucket", names[4]).unlink()
    with pytest.raises(gputex.InputError, match=f"line 6: the file {paths[4]} does not exist"):
        list_labeled_files(Path("manifest.csv"))


def test_small_files_are_downloaded_concurrently(http_server):
    entries = FileListing([f"{http_server.url}/bucket/tiles"]).list_until().select(slice(8))
    barrier = threading.Barrier(8, timeout=20)

    def wait_for_other_requests(request):
        barrier.wait()

    http_server.get_fault = wait_for_other_requests
    assert len(list(entries.prefetch_entries())) == 8
    assert not barrier.broken


def test_fingerprint_depends_on_content_and_sidecars(bucket):
    def get_fingerprint():
        return FileListing([f"{bucket[1]}/a.tif"]).list_until().get_fingerprint()

    Path("root/bucket/a.tif").write_bytes(b"1")
    fingerprints = [get_fingerprint(), get_fingerprint()]
    for name in ("a.tif", "a.tif.aux.xml"):
        Path("root/bucket", name).write_bytes(b"2")
        fingerprints.append(get_fingerprint())
    assert fingerprints[0] == fingerprints[1] and len(set(fingerprints)) == 3


def test_tiff_npy_and_containers_give_the_features_of_local_files(http_server, run_command, rng):
    os.chdir("root/bucket")
    names = [f"tiles/{path.relative_to('tiles')}" for path in sorted(Path("tiles").glob("*/*"))]
    tifffile.imwrite("a.tif", rng.integers(0, 256, (96, 96), np.uint8), tile=(32, 32))
    np.save("a.npy", rng.integers(0, 256, (5, 24, 24), np.uint8))
    with zipfile.ZipFile("a.zip", "w") as zip_file, tarfile.open("a.tar", "w") as tar_file:
        for name in names:
            zip_file.write(name)
            tar_file.add(name)
    images = [{"bytes": Path(name).read_bytes()} for name in names]
    pd.DataFrame({"image": images}).to_parquet("a.parquet", row_group_size=16)
    for name in ("masked.tif", "masked.tif.msk"):
        shutil.copy("a.tif", name)
    os.chdir("../..")
    files = ["a.tif", "a.npy", "a.zip", "a.tar", "a.parquet"]
    options = (*FEATURE_OPTIONS, "--tile", 24)
    run_command("features", *(f"root/bucket/{name}" for name in files), *options, "-o", "a.csv")
    urls = [f"{http_server.url}/bucket/{name}?sig=SECRET" for name in (*files, "masked.tif")]
    message = run_command("features", *urls, *options, "-o", "b.csv", status=3)
    assert "mask sidecar cannot be read from a URL" in message
    expected = pd.read_csv("a.csv").replace("^root", http_server.url, regex=True)
    assert_frame_equal(pd.read_csv("b.csv")[:-1][expected.columns], expected, check_dtype=False)
    for name in files[2:]:  # one status request, then downloads for the listing and the worker
        assert sum(request.path.endswith(name) for request in http_server.requests) <= 4
    assert_no_secret_in_files()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("features {}", "/missing.png does not exist"),
        ("classify {} root", "/missing.png: it does not exist"),
        ("features root -o{}", "outputs must be local files"),
        ("train root --labels {}", "--labels selects data in a container"),
        ("train root -o {}", "outputs must be local files"),
        ("evaluate root -o {}", "outputs must be local files"),
        ("classify model.npz root -o {}", "outputs must be local files"),
        ("map {} -o a.tif", "must be local files"),
        ("features root --recipe={}", "missing.png"),
        ("info {}", "missing.png"),
        ("features zip://a::{}", "Chained URLs"),
        ("features x{}", "unknown protocol 'xhttp'"),
    ],
)
def test_error_messages_have_no_credentials(http_server, run_command, arguments, expected):
    url = f"http://user:SECRET@{http_server.address}/missing.png?token=SECRET"
    status = 2 if "local" in expected or arguments.startswith("info") else 1
    message = run_command(*arguments.format(url).split(), status=status)
    assert expected in message and "SECRET" not in message


def test_missing_extra_is_named(http_server, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(gputex.InputError, match="Install gputex with its 'remote' extra"):
        gputex.load_model(f"{http_server.url}/model.npz")


def test_local_paths_do_not_import_fsspec(model):
    code = (
        "import sys, gputex.cli, gputex.io.sources as sources, gputex.models.model_file as models\n"
        "models.read_model('root/bucket/model.npz')\n"
        "sources.FileListing(['root/bucket/tiles']).list_until().get_fingerprint()\n"
        "assert not {'fsspec', 'aiohttp'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
