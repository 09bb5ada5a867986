"""The scripts' repeated code stays equal, and imports go one way: tools -> scripts -> common."""

import ast
import difflib
from collections import defaultdict
from dataclasses import asdict
from typing import get_args

import gail_atari_variants
import gail_babyai_baseline
import gail_babyai_fake_cond
import hashreward_atari
from common.cli import get_field_types, get_paper_preset
from tools.scripts import ROOT_SCRIPTS

import pytest
from conftest import ROOT, run_python

ATARI = {"hashreward_atari", "gail_atari_variants"}
BABYAI = set(ROOT_SCRIPTS) - ATARI
EVERY_SCRIPT = {
    "compute_gae",
    "compute_ppo_loss",
    "PPOBatch",
    "gather_actions",
    "standardize_values",
    "main",
}
REQUIRED = {
    "make_agent",
    "make_discriminator",
    "collect_rollout",
    "update_discriminator",
    "update_policy",
    "train",
}
ALWAYS_DIFFERENT = {"Args", "Discriminator", "compute_discriminator_loss", "train"}
DIFFERENT_IN_ATARI = {"compute_pretraining_loss", "step_discriminator", "compute_reward"}
DIFFERENT_IN_BABYAI = {"make_discriminator", "compute_episode_rewards", "update_discriminator"}


def parse_definitions(script):
    body = ast.parse((ROOT / f"{script}.py").read_text()).body
    return {n.name: ast.dump(n) for n in body if isinstance(n, ast.FunctionDef | ast.ClassDef)}


def list_imports(path):
    modules = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    return modules


@pytest.mark.parametrize(
    ("scripts", "exceptions"),
    [(ATARI, DIFFERENT_IN_ATARI), (BABYAI, DIFFERENT_IN_BABYAI)],
    ids=["atari", "babyai"],
)
def test_definitions_of_one_name_are_equal_within_a_domain(scripts, exceptions):
    versions = defaultdict(set)
    for script in scripts:
        definitions = parse_definitions(script)
        assert definitions.keys() >= EVERY_SCRIPT | REQUIRED
        for name, source in definitions.items():
            versions[name].add(source)
    assert {name for name in versions if len(versions[name]) > 1} == ALWAYS_DIFFERENT | exceptions


def test_ppo_is_equal_in_all_five_scripts():
    definitions = list(map(parse_definitions, ROOT_SCRIPTS))
    assert all(len({script[name] for script in definitions}) == 1 for name in EVERY_SCRIPT)


def test_the_oracle_differs_from_the_baseline_in_one_statement():
    sources = [
        (ROOT / f"gail_babyai_{name}.py").read_text() for name in ("baseline", "oracle_filter")
    ]
    lines = [ast.unparse(ast.parse(source).body[1:]).splitlines() for source in sources]
    changed = [line for line in difflib.ndiff(*lines) if line[0] == "+" and '"""' not in line]
    assert len(changed) == 2 and "exp_name" in changed[0] and "negatives.extend" in changed[1]


def test_compared_methods_have_equal_settings():
    assert (
        asdict(hashreward_atari.Args(exp_name="")).items()
        <= asdict(gail_atari_variants.Args()).items()
    )
    paper_preset = get_paper_preset(hashreward_atari.Args) | {"vail_original": True}
    assert paper_preset == get_paper_preset(gail_atari_variants.Args)
    (variant_type,) = get_field_types(gail_atari_variants.Args)["variant"]
    assert get_args(variant_type) == tuple(gail_atari_variants.VARIANTS)

    for preset in "fast", "paper":
        baseline = asdict(gail_babyai_baseline.Args(exp_name="", preset=preset))
        del baseline["sub_trajectories"]
        assert (
            baseline.items()
            <= asdict(gail_babyai_fake_cond.Args(exp_name="", preset=preset)).items()
        )


@pytest.mark.parametrize("script", ROOT_SCRIPTS)
def test_a_script_imports_at_most_nine_common_modules_and_no_script_or_tool(script):
    imports = list_imports(ROOT / f"{script}.py")
    assert 0 < sum(name.startswith("common.") for name in imports) <= 9
    assert not {name.split(".")[0] for name in imports} & {"tools", *ROOT_SCRIPTS}


def test_common_imports_no_script_or_tool_and_only_the_cli_exits():
    paths = list((ROOT / "common").rglob("*.py"))
    assert len(paths) > 20
    for path in paths:
        imports, source = list_imports(path), path.read_text()
        assert not {name.split(".")[0] for name in imports} & {"tools", *ROOT_SCRIPTS}
        if path.parent.name == "networks" or path.stem.endswith("_env"):
            assert not any(name.startswith(("common.run", "common.cli")) for name in imports)
        assert path.name == "cli.py" or not ("SystemExit" in source or "sys.exit" in source)


@pytest.mark.parametrize(
    ("script", "other_library"),
    [("gail_atari_variants", "minigrid"), ("gail_babyai_fake_cond", "ale_py")],
)
def test_a_script_imports_common_before_torch_and_not_the_other_domain(script, other_library):
    code = f"""import sys, {script}
names = list(sys.modules)
print(names.index("common") < names.index("torch._C"), "{other_library}" in names)"""
    assert run_python("-c", code).stdout.endswith("True False\n")
