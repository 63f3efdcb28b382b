"""No code outside a family's folder names the family, so none can branch on a model's type.

Code means identifiers and string literals. Comments and docstrings may name anything.
"""

import ast
import re

import grimp
import pytest

from omnibus_services.registry import FAMILIES
from tests.support.processes import ROOT

SERVICES = "services/omnibus_services"
# Families build on each other's architectures, so these words are barred only from code that they share.
ARCHITECTURES = {"llama", "mistral", "qwen", "whisper"}
# A brand is the first word of a name. One that is also a common word in code takes the next word with it.
BRANDS = {
    re.match("(step-)?[a-z]+", family.name)[0].replace("-", ".?")
    for family in FAMILIES
    if "tts" in family.stages
}
FEATURES = "WhisperFeatureExtractor"  # This is transformers' mel spectrogram, which many encoders take.
ALLOWED = {
    # These are two model names in OpenAI's API, the library that wraps espeak-ng, a table of tensor names,
    # and the name of a tool-call format in a message.
    "shared/omnibus/protocol/kinds.py": r"whisper-1|gpt-realtime-whisper",
    f"{SERVICES}/text/phonemizer.py": r"^piper$|Piper(Config|Voice)",
    f"{SERVICES}/engine/transformer.py": r"META_LLAMA_KEYS",
    f"{SERVICES}/thinker/template.py": r"in Qwen's form",
}


def folder_of(family, depth=None):
    return "/".join(["services", *family.package.split(".")[:depth], ""])


def list_words(source):
    """Return the identifiers and string literals of a module, without its docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return {
        value
        for node in nodes
        if node not in docstrings
        for _, value in ast.iter_fields(node)
        if isinstance(value, str)
    }


def find_family_names(path, source):
    names = {
        name
        for family in FAMILIES
        if not path.startswith(folder_of(family))
        for name in {family.name, family.short_name} - ARCHITECTURES
    }
    patterns = [name.replace("-", ".?") for name in names]
    if not any(path.startswith(folder_of(family, depth=3)) for family in FAMILIES):
        # A brand must start a word, since "streaming" ends with one.
        patterns += [*ARCHITECTURES, *(f"(?<![a-z]){brand}" for brand in BRANDS)]
        patterns += [f"(?-i:{brand.title()})" for brand in BRANDS]
    barred, allowed = re.compile("|".join(patterns), re.IGNORECASE), re.compile(ALLOWED.get(path, "^$"))
    return {word for word in list_words(source) if barred.search(allowed.sub("", word).replace(FEATURES, ""))}


def test_only_the_registry_names_a_family_outside_its_folder():
    found = {
        path: names
        for top in ("shared", "gateway", "services", "deploy")
        for file in (ROOT / top).rglob("*.py")
        if (names := find_family_names(path := file.relative_to(ROOT).as_posix(), file.read_text()))
    }
    assert found.pop(f"{SERVICES}/registry.py")
    assert found == {}


def test_no_family_imports_another():
    """Variants that share a network are subfolders of one folder."""
    graph = grimp.build_graph("omnibus_services", cache_dir=None)
    folders = {".".join(family.package.split(".")[:3]) for family in FAMILIES}
    assert graph.chain_exists("omnibus_services.tts.piper", "omnibus_services.text", as_packages=True)
    assert graph.find_illegal_dependencies_for_layers([folders]) == set()


@pytest.mark.parametrize(
    ("module", "condition"),
    [
        ("engine/transformer.py", 'config.model_type == "llama"'),
        ("engine/layers/backbone.py", 'config.model_type in ("qwen2", "mistral")'),
        ("thinker/chat_model.py", "isinstance(config, transformers.Qwen3Config)"),
        ("tts/frame_adapter.py", "self.is_ming"),
        ("tts/higgs/v2/adapter.py", 'family.name == "higgs-v3"'),
    ],
)
def test_a_planted_branch_is_found_but_a_comment_is_not(module, condition):
    assert find_family_names(f"{SERVICES}/{module}", f"if {condition}: pass")
    assert not find_family_names(f"{SERVICES}/{module}", f"'''{condition}.'''\nstreaming = 1  # {condition}")
