import os

import pytest

from omnibus_services import disk_cache
from omnibus_services.disk_cache import cached_folder


class Recipe:
    def __init__(self, folder):
        self.source, self.code, self.runs = folder / "source", folder / "code", 0
        self.source.write_text("a")
        self.code.write_text("1")

    def make(self, folder):
        self.runs += 1
        (folder / "made").write_text(self.source.read_text() + self.code.read_text())

    def read(self, make=None):
        with cached_folder("kind", [self.source], [self.code], make or self.make) as folder:
            return (folder / "made").read_text()


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "user_cache_path", lambda name: tmp_path / "cache" / name)
    return Recipe(tmp_path)


def test_a_folder_is_made_once_and_again_when_its_source_or_code_changes(recipe):
    assert (recipe.read(), recipe.read(), recipe.runs) == ("a1", "a1", 1)
    recipe.source.write_text("bb")
    assert recipe.read() == "bb1"
    recipe.code.write_text("2")
    assert recipe.read() == "bb2"


def read_version(recipe, code):
    recipe.code.write_text(code)
    return recipe.read()


def let_days_pass(tmp_path, days):
    for file in tmp_path.rglob("made"):
        used = file.parent.stat().st_mtime - days * 24 * 3600
        os.utime(file.parent, (used, used))


def test_two_versions_of_the_code_share_the_cache(recipe):
    with cached_folder("kind", [recipe.source], [recipe.code], recipe.make) as folder:
        assert read_version(recipe, "2") == "a2"
        assert (folder / "made").read_text() == "a1"
    assert [read_version(recipe, code) for code in "121"] == ["a1", "a2", "a1"]
    assert recipe.runs == 2


@pytest.mark.parametrize(("days", "kept"), [(1, ["a1", "a3", "a4"]), (4, ["a1", "a4"]), (8, ["a4"])])
def test_only_three_versions_stay_and_none_that_a_week_has_not_used(recipe, tmp_path, days, kept):
    for code in "12314":
        let_days_pass(tmp_path, days)
        read_version(recipe, code)
    assert sorted(file.read_text() for file in tmp_path.rglob("made")) == kept


def test_an_upgrade_frees_the_old_version_at_a_later_start(recipe, tmp_path):
    read_version(recipe, "1"), read_version(recipe, "2")
    let_days_pass(tmp_path, 8)
    assert (recipe.read(), recipe.runs) == ("a2", 2)
    assert [file.read_text() for file in tmp_path.rglob("made")] == ["a2"]


def test_a_folder_that_failed_halfway_is_not_kept(recipe):
    def fail(folder):
        (folder / "made").write_text("half")
        raise ValueError

    with pytest.raises(ValueError):
        recipe.read(fail)
    assert recipe.read() == "a1"


def test_a_worker_that_finishes_second_takes_the_first_ones_folder(recipe):
    def overtaken(folder):
        recipe.read()
        (folder / "made").write_text("second")

    assert recipe.read(overtaken) == "a1"


def test_a_cache_that_cannot_be_written_still_serves(recipe, tmp_path):
    (tmp_path / "cache").write_text("This is no folder.")
    assert recipe.read() == "a1"


@pytest.mark.parametrize("name", ["made", "checksum"])
@pytest.mark.parametrize("content", [None, "", "zz"], ids=["missing", "truncated", "overwritten"])
def test_a_damaged_folder_is_made_again_once(recipe, tmp_path, name, content):
    recipe.read()
    (file,) = tmp_path.rglob(name)
    file.unlink() if content is None else file.write_text(content)
    assert (recipe.read(), recipe.read(), recipe.runs) == ("a1", "a1", 2)


def test_making_a_folder_deletes_those_of_deleted_sources_and_of_killed_workers(recipe, tmp_path):
    others = []
    for name in ("deleted", "kept"):
        (tmp_path / name).mkdir()
        others.append(other := Recipe(tmp_path / name))
        other.source.write_text(name)
        other.read()
    others[0].source.unlink()
    (kept,) = (file.parents[1] for file in tmp_path.rglob("made") if file.read_text() == "kept1")
    for name in (".killed", ".running"):
        (kept / name).mkdir()
    os.utime(kept / ".killed", (0, 0))
    recipe.read()
    assert sorted(file.read_text() for file in tmp_path.rglob("made")) == ["a1", "kept1"]
    assert [folder.name for folder in kept.glob(".*")] == [".running"]
