"""Copies of sft.py with one statement of the package removed or moved, and what a run of each comes to."""

import ast
import copy
import json

from support.faults import before_each_step
from support.ranks import ROOT
from support.runs import read_weights, run_script

FUNCTIONS = ("load_data", "load_model", "adapt", "shard_and_check", "train", "save_model", "share_model")
OBJECTS = {"st", "resume", "log", "checkpoints", "loss_scale", "exporter", "shard", "apply_liger", "add_lora"}


def calls_package(node):
    """Look at a compound statement's own head, not at its body."""
    heads = [node.test] if isinstance(node, ast.If) else [node.iter] if isinstance(node, ast.For) else [node]
    heads = node.items if isinstance(node, ast.With) else heads
    calls = [each.func for head in heads for each in ast.walk(head) if isinstance(each, ast.Call)]
    calls += [node.test] if isinstance(node, ast.If) else []
    return any(ast.unparse(call).partition(".")[0] in {*OBJECTS, *FUNCTIONS} for call in calls)


def list_blocks(tree):
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name in FUNCTIONS]
    bodies = [getattr(node, "body", None) for function in functions for node in ast.walk(function)]
    return [body for body in bodies if isinstance(body, list)]


def list_names(node, kind):
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, kind)}


def depends(later, earlier):
    """Python itself refuses a name that is not there yet."""
    return isinstance(later, ast.Return) or bool(list_names(later, ast.Load) & list_names(earlier, ast.Store))


def list_places(block, place):
    """Return the first and the last place to which a statement can move without leaving a name undefined."""
    first = last = place
    while first > 0 and not depends(block[place], block[first - 1]):
        first -= 1
    while last + 1 < len(block) and not depends(block[last + 1], block[place]):
        last += 1
    return {first, last} - {place}


def list_mutants():
    """Yield a description and the source of each."""
    tree = ast.parse((ROOT / "sft.py").read_text())

    def mutate(number, change):
        change(list_blocks(mutant := copy.deepcopy(tree))[number])
        return ast.unparse(mutant)

    for number, block in enumerate(list_blocks(tree)):
        for place, node in enumerate(block):
            if not calls_package(node):
                continue
            name = ast.unparse(node).splitlines()[0][:60]
            changes = {
                f"to {to}": lambda own, to=to, at=place: own.insert(to, own.pop(at)) for to in list_places(block, place)
            }
            if isinstance(node, ast.If) and not isinstance(node.test, ast.Attribute):
                changes["always"] = lambda own, at=place: setattr(own[at], "test", ast.Constant(True))
            if isinstance(node, ast.With):
                for item in range(1, len(node.items)):
                    changes[f"without item {item}"] = lambda own, at=place, item=item: own[at].items.pop(item)
            elif not isinstance(node, ast.For | ast.Return):
                changes["removed"] = lambda own, at=place: own.__setitem__(at, ast.Pass())
            for how, change in changes.items():
                yield f"{name}: {how}", mutate(number, change)


def run_mutant(world, settings, script):
    """Return the run's error, if any, how many steps it began, and all that it left which matters."""
    begun = []
    try:
        run = run_script(world, settings, script, [(lambda *_: before_each_step(begun.append),)])
    except NameError as error:
        return repr(error), len(begun), None
    if run.error:
        return run.error, len(begun), None
    outcome = {"files": sorted(str(path.relative_to(run.folder)) for path in run.folder.rglob("*"))}
    outcome["metrics"] = [
        {name: value for name, value in row.items() if name.endswith(("step", "loss", "norm", "rate", "scale"))}
        for row in run.metrics
    ]
    for path in run.folder.glob("*/*.safetensors"):
        outcome[path.parent.name] = {name: each.float().tolist() for name, each in read_weights(path.parent).items()}
    for path in run.folder.glob("step_*/state/state.json"):
        state = json.loads(path.read_text())
        outcome[f"state {state['step']}"] = [
            list(state["required"]),
            state["best"],
            state["choices"],
            state["loss_scale"],
        ]
    return None, len(begun), outcome
