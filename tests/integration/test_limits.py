"""Input that exceeds a limit is rejected before it uses significant time or memory."""

import zlib

import numpy as np
import pytest
from scipy import sparse

import fasttrees
from fasttrees.utils import limits
from tests.helpers import fit_estimator, make_estimator, make_regression_data, run_python
from tests.integration.model_files import SAVED_MODEL_DIRECTORY, join_model_file, split_model_file

SAVED_TREE_PATH = SAVED_MODEL_DIRECTORY / "version-1-tree.fasttrees"


def replace_first_array(declared_shape, block):
    """Return the saved tree's file with `block` as the compressed data of its first array."""
    prefix, header, blocks = split_model_file(SAVED_TREE_PATH.read_bytes())
    name, dtype, _, _ = header["arrays"][0]
    header["arrays"][0] = [name, dtype, declared_shape, len(block)]
    return join_model_file(prefix, header, [block, *blocks[1:]])


@pytest.mark.slow
def test_rejection_uses_bounded_memory_and_time(tmp_path):
    oversized_shape_path = tmp_path / "oversized_shape"
    oversized_shape_path.write_bytes(replace_first_array([2**40], zlib.compress(b"")))

    oversized_file_path = tmp_path / "oversized_file"
    with oversized_file_path.open("wb") as file:
        file.write(SAVED_TREE_PATH.read_bytes())
        file.truncate(limits.MAX_MODEL_BYTES + 1)  # A sparse file uses no disk space.

    # The block decompresses to 300 MiB, but its declared shape has one element.
    compressor = zlib.compressobj(1)
    block = b"".join(compressor.compress(bytes(2**20)) for _ in range(300)) + compressor.flush()
    oversized_block_path = tmp_path / "oversized_block"
    oversized_block_path.write_bytes(replace_first_array([1], block))

    code = """
        import os, resource, sys, numpy as np, fasttrees
        page_count = int(open("/proc/self/statm").read().split()[0])
        max_bytes = page_count * resource.getpagesize() + 200 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
        max_seconds = round(sum(os.times()[:2])) + 20
        resource.setrlimit(resource.RLIMIT_CPU, (max_seconds, max_seconds))
        fit = fasttrees.GradientBoostingClassifier().fit
        calls = [
            lambda: fit(np.broadcast_to(0.0, (2**31, 1)), np.broadcast_to(0, 2**31)),
            lambda: fit(np.broadcast_to(0.0, (1000, 10**6 + 1)), np.zeros(1000)),
            lambda: fit(np.zeros((10**5, 1)), np.arange(10**5)),
            *(lambda path=path: fasttrees.load(path) for path in sys.argv[1:]),
        ]
        for call in calls:
            try:
                call()
            except ValueError as error:
                print(error)
    """
    output = run_python(code, oversized_shape_path, oversized_file_path, oversized_block_path)
    expected_messages = [
        f"limit is {limits.MAX_ROWS:,}",
        f"limit is {limits.MAX_FEATURES:,}",
        f"limit is {limits.MAX_CLASSES:,}",
        f"limit is {limits.MAX_MODEL_BYTES:,}",
        f"limit is {limits.MAX_MODEL_BYTES:,}",
        "damaged",
    ]
    for message, expected in zip(output.splitlines(), expected_messages, strict=True):
        assert expected in message


def test_too_many_rows_or_features_raise(estimator):
    for shape, limit in [((2**31, 1), limits.MAX_ROWS), ((2, 10**6 + 1), limits.MAX_FEATURES)]:
        with pytest.raises(ValueError, match=f"limit is {limit:,}"):
            make_estimator(estimator).fit(np.broadcast_to(0.0, shape), np.broadcast_to(0, shape[0]))


def test_sparse_input_too_large_for_dense_bins_raises(representative_estimator):
    # A categorical feature requires dense bins.
    model = make_estimator(representative_estimator, categorical_features=[0])
    with pytest.raises(ValueError, match=f"limit is {limits.MAX_DENSIFIED_ENTRIES:,}"):
        model.fit(sparse.csr_array((10**6, 10**4)), np.zeros(10**6))


def test_too_many_classes_raise(classifier):
    with pytest.raises(ValueError, match=f"limit is {limits.MAX_CLASSES:,}"):
        make_estimator(classifier).fit(np.zeros((20_000, 1)), np.arange(20_000))


def test_too_many_categories_raise(monkeypatch):
    monkeypatch.setattr("fasttrees.data.schema.inference.MAX_CATEGORIES", 30)
    names = [f"name {index}" for index in range(40)]
    with pytest.raises(ValueError, match=r"'c'.*40 distinct values.*limit is 30"):
        fasttrees.Dataset({"c": names})
    with pytest.raises(ValueError, match=r"'c'.*limit is 30"):
        fasttrees.Dataset.from_batches(lambda: [{"c": names[:20]}, {"c": names[20:]}])


def test_model_above_the_size_limit_is_not_saved(monkeypatch, tmp_path):
    monkeypatch.setattr("fasttrees.model.serialization.MAX_MODEL_BYTES", 1000)
    model = fit_estimator(fasttrees.DecisionTreeRegressor, *make_regression_data())
    with pytest.raises(ValueError, match="limit is 1,000"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
