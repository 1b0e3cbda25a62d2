import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_every_file_and_runs_the_demo_elsewhere(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "src/driftline", source / "src/driftline", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", source], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--no-compile", "--target", installed, wheel], check=True)
    packed, written = (
        {path.relative_to(top) for path in top.rglob("*")}
        for top in (installed / "driftline", source / "src/driftline")
    )
    assert packed == written

    elsewhere = os.environ | {"PYTHONPATH": str(installed), "PYTHONVERBOSE": "1"}
    command = [sys.executable, installed / "bin/driftline", "demo", "--seconds", "0.2"]
    result = subprocess.run(command, cwd=tmp_path, env=elsewhere, capture_output=True, text=True, check=True)
    assert (tmp_path / "demo.png").stat().st_size > 10_000 and str(ROOT / "src/driftline") not in result.stderr
