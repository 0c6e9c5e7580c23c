"""The dependencies in pyproject.toml, against the imports and for each platform."""

import re
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
IMPORT_PATTERN = re.compile(
    r"^ *(?:lazy )?(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?(?: +#.*)?$)", re.M
)
OWN_PACKAGES = {"minigpt", "reference", "tests", "tools"}
DISTRIBUTION_NAMES = frozendict(llama_cpp="llama-cpp-python", yaml="pyyaml")


def list_requirements(*extras):
    extra_lines = [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    return [Requirement(line) for line in PROJECT["dependencies"] + extra_lines]


def get_names(requirements):
    return {canonicalize_name(requirement.name) for requirement in requirements}


def find_imported_distributions(*packages):
    paths = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    source = "\n".join(path.read_text("utf-8") for path in paths)
    modules = set(map("".join, IMPORT_PATTERN.findall(source)))
    modules -= sys.stdlib_module_names | OWN_PACKAGES
    return {canonicalize_name(DISTRIBUTION_NAMES.get(module, module)) for module in modules}


def test_dependencies_cover_every_import_of_minigpt_and_no_more():
    imported = find_imported_distributions("minigpt")
    user_extras = PROJECT["optional-dependencies"].keys() - {"test", "bench"}
    assert get_names(list_requirements()) <= imported <= get_names(list_requirements(*user_extras))


def test_extras_cover_every_import_of_tests_and_tools():
    imported = find_imported_distributions("reference", "tests", "tools")
    assert imported <= get_names(list_requirements(*PROJECT["optional-dependencies"]))


@pytest.mark.parametrize(
    ("platform", "machine", "expected"),
    [
        ("linux", "x86_64", {"numba", "llvmlite", "mpich"}),
        ("linux", "aarch64", {"numba", "llvmlite", "mpich"}),
        ("darwin", "arm64", {"numba", "llvmlite", "mpich"}),
        ("darwin", "x86_64", {"mpich"}),
        ("win32", "AMD64", {"numba", "llvmlite"}),
        ("win32", "ARM64", set()),
    ],
)
def test_markers_select_only_packages_with_a_wheel(platform, machine, expected):
    environment = {"sys_platform": platform, "platform_machine": machine}
    selected = [r for r in list_requirements("mpi") if r.marker and r.marker.evaluate(environment)]
    assert get_names(selected) == expected
