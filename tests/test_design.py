"""What the manual says of the code's shape, and the options and links that it names."""

import ast
import graphlib
import importlib
import re
import textwrap

import pytest
from support.ranks import ROOT

from shardtune.options.parse import Options, declared_fields

LAYERS = [
    {"errors"}, {"world"}, {"options"}, {"files"}, {"data"}, {"model"}, {"run"}, {"inference"},
    {"decisions", "drafts", "grpo", "preferences"}, {"distillation"}, {"api", "__main__"},
]  # fmt: skip
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_imports():
    """Return each module of the package with those that it imports, at its top or anywhere else."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "shardtune").rglob("*.py")
    }
    return {
        name: {
            whole if (whole := f"{node.module}.{alias.name}") in paths else node.module
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom) and node.module.startswith("shardtune.")
            for alias in node.names
        }
        for name, path in paths.items()
    }


def test_imports_go_one_way():
    imports, levels = list_imports(), {part: level for level, parts in enumerate(LAYERS) for part in parts}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)
    for name, others in imports.items():
        for own, theirs in ((name.split(".")[1], other.split(".")[1]) for other in others):
            assert own == theirs or levels[theirs] < levels[own], f"{name} imports {theirs}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        titles = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_every_option_that_the_manual_names_exists():
    import distill  # noqa: F401
    import grpo  # noqa: F401
    import infer  # noqa: F401  (with the next, it declares every option)
    import mydataset  # noqa: F401

    def list_options(cls):
        return set(declared_fields(cls)).union(*map(list_options, cls.__subclasses__()))

    benchmarks = re.findall(r'"--(\w+)"', "".join(path.read_text() for path in (ROOT / "benchmarks").glob("*.py")))
    known = list_options(Options) | {*benchmarks, "config", "help", "version", "a_b"}
    known |= {"decisions", "preferences", "prompts"}
    known |= {"script", "overwrite"}  # of `shardtune convert`
    known |= {"nodes", "time", "outfile"}  # sbatch's and llama.cpp's; their others have hyphens
    for page in PAGES:
        assert set(re.findall(r"(?<![\w-])--([a-z]\w+)(?![\w-])", page.read_text())) <= known, page.name


@pytest.mark.parametrize(
    "module",
    [
        "shardtune.api",
        *(f"shardtune.{part}.api" for part in ("decisions", "distillation", "drafts", "grpo", "preferences")),
    ],
)
def test_the_manual_lists_exactly_the_public_names(module):
    table = (ROOT / "docs/api.md").read_text().partition(f"| `{module}` |")[2].partition("\n\n")[0]
    listed = {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert listed == {name for name in vars(importlib.import_module(module)) if not name.startswith("_")}


@pytest.mark.parametrize("script", ["sft.py", "dpo.py", "grpo.py", "decide.py", "distill.py", "draft.py"])
def test_a_training_script_imports_only_public_modules(script):
    imported = re.findall(r"(?m)^\s*(?:from|import) (shardtune\S*)", (ROOT / script).read_text())
    assert imported and all(name.endswith(".api") for name in imported)


def test_sft_makes_the_libraries_calls_itself_in_order():
    once = [
        "init_process_group", "load_datasets", "auto_class.from_pretrained", "_apply_liger_kernel_to_instance",
        " LoraConfig", "get_peft_model", "checkpoint_wrapper", "MixedPrecisionPolicy", "CPUOffloadPolicy",
        "fully_shard", "optim.AdamW", "get_scheduler", "wandb.init",
    ]  # fmt: skip
    calls = [
        *once,
        "ask_password",
        "token_losses = model",
        "backward",
        "all_reduce",
        "clip_grad_norm_",
        "optimizer.step",
    ]
    text = (ROOT / "sft.py").read_text()
    places = [text.index(f"{call}(") for call in calls] + [text.rindex("full_state_dict(")]
    assert places == sorted(places)
    siblings = "".join((ROOT / f"{name}.py").read_text() for name in ("dpo", "grpo", "decide", "draft"))
    assert [call for call in once if f"{call}(" in siblings] == ["load_datasets"]


def test_the_readme_shows_the_scripts_own_loop():
    (shown,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())
    assert textwrap.indent(shown, " " * 12) in (ROOT / "sft.py").read_text()
