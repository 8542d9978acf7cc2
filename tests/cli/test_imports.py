"""Lazy imports keep quick commands quick on Python 3.15, and must also work eagerly, as they do on 3.12."""

import subprocess
import sys

import pytest

HEAVY_LIBRARIES = {"torch", "lightning", "sklearn", "scipy", "pandas", "matplotlib", "mlflow", "optuna", "numba"}


def list_imported_modules(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are eager before Python 3.15")
def test_checking_settings_imports_no_heavy_library():
    code = "from sweeps.cli import main; main(['train', '-m', 'model=sae,cnn3d,mlp,linear,svm,auto', '--cfg', 'job'])"
    assert not list_imported_modules(code) & HEAVY_LIBRARIES


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are eager before Python 3.15")
@pytest.mark.parametrize("command", ["train", "export"])
def test_eager_imports_have_no_cycle_and_exclude_optional_and_slow_libraries(command):
    code = "sys.set_lazy_imports_filter(lambda importer, *_: not importer.startswith('sweeps'))"
    code += f"\nimport sweeps.cli.{command}"
    assert not list_imported_modules(code) & {"torch", "mlflow", "optuna", "distributed", "nilearn"}
