from importlib.metadata import version

from tests.support.processes import run_omnibus


def test_version_comes_from_the_metadata_and_imports_no_command():
    result = run_omnibus("--version", PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0
    assert result.stdout == f"omnibus {version('omnibus-serve')}\n"
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert imported & {"omnibus_gateway", "omnibus_services", "omnibus_deploy.cli.flags", "torch"} == set()


def test_help_lists_version():
    assert "--version" in run_omnibus("--help").stdout
