"""The progress bar with unusual objects as `sys.stderr`."""

import io

import pytest

from tests.helpers import fit_estimator, make_regression_data


class MinimalWriter:
    """Has only the `write` method, like many adapters that redirect a stream to a logger."""

    text = ""

    def write(self, text):
        self.text += text


def make_closed_stream():
    stream = io.StringIO()
    stream.close()
    return stream


@pytest.mark.parametrize("make_stream", [MinimalWriter, make_closed_stream, lambda: None])
@pytest.mark.parametrize("verbose", ["auto", True])
def test_fit_accepts_any_stderr(representative_estimator, monkeypatch, make_stream, verbose):
    stream = make_stream()
    monkeypatch.setattr("sys.stderr", stream)
    X, signal = make_regression_data(100)
    model = fit_estimator(representative_estimator, X, signal, n_estimators=2, verbose=verbose)
    assert len(model.predict(X)) == len(X)
    if make_stream is MinimalWriter:
        assert ("%|" in stream.text) == (verbose is True)
