import shutil
import subprocess

from tests.support.processes import ROOT


def test_run_without_python_says_how_to_install_it(tmp_path):
    shutil.copy(ROOT / "run", tmp_path)
    for tool in ("dirname", "uname"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    result = subprocess.run([tmp_path / "run"], env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1
    assert "apt install python3" in result.stderr or "brew install python" in result.stderr
