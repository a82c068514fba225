"""Side effects of `import fasttrees`, and the error for a missing optional dependency."""

import pytest

from tests.helpers import run_python


@pytest.mark.slow
def test_import_has_no_side_effects_and_missing_dependency_is_named():
    code = """
        import sys, threading, pytest, fasttrees
        from numba.np.ufunc import parallel
        from fasttrees.kernels.predict.row_traversal import predict_rows

        assert not {"matplotlib", "onnx", "shap"} & set(sys.modules)
        assert threading.active_count() == 1
        assert not parallel._is_initialized
        assert not predict_rows.signatures

        model = fasttrees.load("tests/saved/version-1-regressor.fasttrees")
        functions = {"matplotlib": fasttrees.plot.importances, "onnx": fasttrees.export.to_onnx}
        for package_name, function in functions.items():
            sys.modules[package_name] = None
            with pytest.raises(ImportError, match=f"pip install {package_name}"):
                function(model)
    """
    assert run_python(code) == ""
