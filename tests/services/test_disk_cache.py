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


def test_a_folder_is_made_once_and_replaced_when_its_source_or_code_changes(recipe, tmp_path):
    assert (recipe.read(), recipe.read(), recipe.runs) == ("a1", "a1", 1)
    recipe.source.write_text("bb")
    assert recipe.read() == "bb1"
    recipe.code.write_text("2")
    assert recipe.read() == "bb2"
    assert len(list(tmp_path.rglob("made"))) == 1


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
