"""Saving and loading model files."""

import itertools
import json
import os
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fasttrees
from fasttrees.model.serialization import FORMAT_VERSION
from tests.helpers import (
    ESTIMATORS,
    REPOSITORY_ROOT,
    append_checksum,
    assert_same_model,
    fit_estimator,
    make_estimator,
    make_mixed_frame,
    make_regression_data,
    predict_scores,
    run_python,
)

SAVED_DIRECTORY = REPOSITORY_ROOT / "tests" / "saved"
CLASSIFIER_PATH = SAVED_DIRECTORY / "version-1-classifier.fasttrees"
VERSION_OFFSET = 8
HEADER_LENGTH_OFFSET = 12
CHECKSUM_BYTES = 32


def test_round_trip_preserves_parameters_and_attributes(estimator, tmp_path):
    X, signal = make_mixed_frame()
    model = fit_estimator(
        estimator, X, signal, categorical_features=["items"], max_depth=np.int64(4)
    )
    model.save(tmp_path / "model")
    loaded = fasttrees.load(str(tmp_path / "model"))
    assert type(loaded) is estimator
    assert vars(loaded).keys() == vars(model).keys()
    assert loaded.get_params() == model.get_params()
    assert loaded.schema_ == model.schema_
    assert loaded.resolved_params_ == model.resolved_params_
    assert_same_model(loaded, model)
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize(
    "labels", [["a", "é"], [False, True], np.array([3, 9], np.uint8), [1.0, 2.0]]
)
def test_round_trip_preserves_labels_and_class_weight(multiclass, labels, tmp_path):
    X, signal = make_regression_data()
    class_weight = {labels[1]: 2}
    model = make_estimator(
        multiclass, class_weight=class_weight, random_state=np.random.default_rng(0)
    )
    model.fit(X, np.take(labels, signal > 0)).save(tmp_path / "model")
    loaded = fasttrees.load(tmp_path / "model")
    assert_array_equal(loaded.predict(X), model.predict(X), strict=True)
    assert loaded.class_weight == class_weight


@pytest.mark.slow
def test_predictions_are_bit_identical_in_a_new_process(tmp_path):
    """One subprocess loads every estimator, because starting it dominates the run time."""
    X, signal = make_mixed_frame()
    paths = []
    expected = []
    for estimator in ESTIMATORS:
        model = fit_estimator(estimator, X, signal)
        path = tmp_path / estimator.__name__
        model.save(path)
        path.with_suffix(".pickle").write_bytes(pickle.dumps(model))
        paths.append(path)
        expected += [predict_scores(model, X).tobytes().hex()] * 2
    code = """
        import sys, joblib, fasttrees
        from tests.helpers import make_mixed_frame, predict_scores
        X, _ = make_mixed_frame()
        for path in sys.argv[1:]:
            for model in (fasttrees.load(path), joblib.load(path + ".pickle")):
                print(predict_scores(model, X).tobytes().hex())
    """
    assert run_python(code, *paths).split() == expected


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_version_loads(version):
    expected = json.loads((SAVED_DIRECTORY / f"version-{version}.json").read_text("utf-8"))
    for name, predictions in expected["predictions"].items():
        model = fasttrees.load(SAVED_DIRECTORY / f"version-{version}-{name}.fasttrees")
        assert_allclose(predict_scores(model, expected["records"]), predictions, rtol=1e-12)
        assert "city" in str(model.summary())


@pytest.mark.parametrize(("fit_zone", "predict_zone"), [(None, "UTC"), ("UTC", None)])
def test_round_trip_preserves_whether_times_have_a_zone(fit_zone, predict_zone, tmp_path):
    frame, signal = make_mixed_frame()
    days = frame["day"].dt
    model = fasttrees.DecisionTreeRegressor(max_depth=2)
    model.fit(frame.assign(day=days.tz_localize(fit_zone)), signal).save(tmp_path / "model")
    with pytest.raises(ValueError, match="time zone"):
        fasttrees.load(tmp_path / "model").predict(frame.assign(day=days.tz_localize(predict_zone)))


def test_write_error_preserves_the_existing_file(estimator, tmp_path, monkeypatch):
    (tmp_path / "model").write_bytes(b"existing")

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    model = fit_estimator(estimator, *make_regression_data())
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        model.save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"existing"]


@pytest.mark.slow
def test_process_exit_during_save_preserves_the_existing_file(tmp_path):
    (tmp_path / "model").write_bytes(b"existing")
    code = (
        "import os, sys, fasttrees; model = fasttrees.load(sys.argv[1]);"
        "os.fsync = lambda descriptor: os._exit(9); model.save(sys.argv[2])"
    )
    command = [sys.executable, "-c", code, CLASSIFIER_PATH, tmp_path / "model"]
    assert subprocess.run(command, cwd=REPOSITORY_ROOT).returncode == 9
    assert (tmp_path / "model").read_bytes() == b"existing"


@pytest.fixture(scope="module", params=["version-1-classifier", "version-2-derived"])
def model_bytes(request):
    return (SAVED_DIRECTORY / f"{request.param}.fasttrees").read_bytes()


@pytest.fixture(scope="module")
def load_bytes(tmp_path_factory):
    """A function that writes bytes to a file and loads it as a model."""
    path = tmp_path_factory.mktemp("damaged") / "model"

    def write_and_load(content):
        path.write_bytes(content)
        return fasttrees.load(path)

    return write_and_load


@given(st.data())
def test_truncated_or_modified_files_are_rejected(model_bytes, load_bytes, data):
    offset = data.draw(st.integers(0, len(model_bytes) - 1))
    modified = bytearray(model_bytes)
    modified[offset] ^= 1
    for content in (model_bytes[:offset], modified, model_bytes + b"\0"):
        with pytest.raises(ValueError, match=r"damaged|not a model|newer format"):
            load_bytes(content)


def test_newer_format_version_is_rejected(model_bytes, load_bytes):
    content = bytearray(model_bytes[:-CHECKSUM_BYTES])
    struct.pack_into("<I", content, VERSION_OFFSET, FORMAT_VERSION + 1)
    with pytest.raises(ValueError, match=r"newer format.*Upgrade"):
        load_bytes(append_checksum(content))


def test_pickle_is_rejected(load_bytes):
    with pytest.raises(ValueError, match="not a model file"):
        load_bytes(pickle.dumps(list(range(50))))


@pytest.mark.bounds_checked
def test_corrupted_indices_are_rejected_or_predict_finite_values(estimator, tmp_path):
    X, signal = make_mixed_frame(100)
    model = fit_estimator(estimator, X, signal, n_estimators=2)
    ensemble = model.ensemble_
    arrays = ensemble._trees.to_dict().values()
    integer_arrays = [array for array in arrays if array.dtype.kind == "i" and len(array)]
    if ensemble._draws is not None:
        integer_arrays.append(ensemble._draws.tree_indices)
    rng = np.random.default_rng(0)
    for array, corrupted_value in itertools.product(integer_arrays, (-2, 0, 1, 10**9)):
        index = rng.integers(array.size)
        original_value = array.flat[index]
        array.flat[index] = corrupted_value
        model.save(tmp_path / "model")
        array.flat[index] = original_value
        try:
            loaded = fasttrees.load(tmp_path / "model")
        except ValueError as error:
            assert "damaged" in str(error)  # noqa: PT017
        else:
            assert np.isfinite(predict_scores(loaded, X)).all()


@pytest.mark.bounds_checked
@settings(max_examples=400)
@given(st.randoms(use_true_random=True))
def test_modified_byte_with_valid_checksum_is_rejected_or_predicts(model_bytes, load_bytes, random):
    content = bytearray(model_bytes[:-CHECKSUM_BYTES])
    offset = random.randrange(HEADER_LENGTH_OFFSET, len(content))
    content[offset] = random.choice(b"\x00\x01\x02\x7f\xff19")
    try:
        model = load_bytes(append_checksum(content))
    except ValueError as error:
        assert "damaged" in str(error)  # noqa: PT017
        return
    rows = [dict.fromkeys(model.schema_.names)] * 20
    assert_array_equal(model.predict(rows)[:1], model.predict(rows[:1]))
