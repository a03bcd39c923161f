"""The command `infer.py evaluate`: how well a model does on some rows, alone or beside another.

`held_out` finds the rows, `measuring` runs each model over them, and `report` puts the results together.
"""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardtune.data.commands import print_lines
from shardtune.data.length import limit_to_positions, settle_length
from shardtune.data.store import Indices
from shardtune.data.tokenizer import load_chat_format, make_chat_format
from shardtune.errors import UserError, escape_controls, explain_os_errors
from shardtune.files.atomic import write_atomically
from shardtune.files.encryption import encrypt_bytes
from shardtune.files.password import obtain_password
from shardtune.files.paths import refuse_mistyped
from shardtune.files.vault import list_encrypted_models
from shardtune.inference.held_out import Rows, Selection
from shardtune.inference.load import choose_device, load_served_config, load_served_tokenizer
from shardtune.inference.measuring import Candidate, Result, add_matches, add_rankings, load_candidate, score_rows
from shardtune.inference.options import EvaluateOptions
from shardtune.inference.ranking import RewardRule
from shardtune.inference.regenerate import check_output
from shardtune.inference.report import Report
from shardtune.inference.sampler import Sampler
from shardtune.inference.serving_options import ServingOptions
from shardtune.inference.verbatim import Recall
from shardtune.model.load import quieten_transformers
from shardtune.options.hub_adapters import name_adapter
from shardtune.options.model import read_adapter_record
from shardtune.options.parse import parse_command
from shardtune.run.export.engines import find_reference
from shardtune.run.log_files import make_finite
from shardtune.world import World, announce


def run_evaluate(argv: Sequence[str]) -> None:
    options = parse_command(EvaluateOptions, argv)
    quieten_transformers()
    selection, world = _select(options), World(device=choose_device())
    other = _describe_other(options, selection.trained) if options.against else None
    configs = [load_served_config(each) for each in (options, other) if each]  # a mistyped --against fails at once
    is_protected = any(entry.protected for entry in selection.entries) or bool(list_encrypted_models(options))
    output = check_output(options.output, is_protected) if options.output else None
    password = obtain_password(options, [source for entry in selection.entries for source in entry.sources], World())

    rows = _open_rows(options, selection, configs, password)
    numbers = rows.choose()[: options.max_rows]
    if options.list_rows:
        return _print_places(rows, numbers, options.json)
    rule = _choose_rule(options, rows)
    _say_if_unrounded(options, selection.trained, configs[0])
    candidates = [Candidate(options, rows)]
    if other:
        candidates.append(_make_rival(other, configs[1], rows, rule, password))
        numbers = _keep_shared(numbers, candidates[1])
    results = [_measure(candidate, numbers, options, world) for candidate in candidates]

    report = Report(rows, numbers, results, candidates[-1].rows is rows, rule)
    summary = report.summarise(options.num_shown, hides_text=is_protected)
    if options.json:
        print_lines([json.dumps(make_finite(summary))])
    else:
        print_lines(map(escape_controls, report.tabulate(summary, options.num_shown)))
    if output:
        _write_rows(output, report.list_rows(), password)


def _select(options: EvaluateOptions) -> Selection:
    if not options.held_out:
        return Selection.from_files(options.dataset, options)
    refuse_mistyped(options.model_name_or_path)
    model = Path(options.model_name_or_path)
    around = (model, *model.absolute().parents)  # loading tells a run's folder from an export
    nearest = next((path for path in around if (path / "run_config.json").exists()), model.parent)
    folder = nearest if options.held_out is True else Path(options.held_out).expanduser()
    local = {name: getattr(options, name) for name in options.local}
    if options.image_folder:
        local["image_folder"] = options.image_folder
    return Selection.from_run(folder, options.eval_set, options.dataset, local)


def _open_rows(options: EvaluateOptions, selection: Selection, configs: list[Any], password: str | None) -> Rows:
    """Tokenise the selection for the first model, at a length that all the models can take."""
    chat_format = load_chat_format(options.find_tokenizer(), selection.options, True, options.tokenizer_revision)
    data_options = selection.options
    for config in configs:
        data_options = limit_to_positions(data_options, config)
    data_options = settle_length(data_options, selection.entries, chat_format.tokenizer)
    selection = dataclasses.replace(selection, options=data_options)
    return Rows(selection, selection.choose_format(chat_format, password), password)


def _print_places(rows: Rows, numbers: Indices, as_json: bool) -> None:
    wheres = rows.find_places(numbers.tolist())
    listed = [{"row": number, "where": wheres[number]} for number in numbers.tolist()]
    if as_json:
        print_lines([json.dumps({"rows": listed})])
    else:
        print_lines(escape_controls(wheres[number]) for number in numbers.tolist())


def _choose_rule(options: EvaluateOptions, rows: Rows) -> RewardRule | None:
    """Return how preferences are rewarded: as in their run, or else as the options say."""
    if not rows.are_preferences:
        if given := options.given & set(options.reward_options):
            raise UserError(f"--{min(given)} is for preferences, and these rows are none. Remove it.")
        return None
    values = rows.selection.trained or vars(options)
    rule = RewardRule(*(values[name] for name in options.reward_options))
    if rows.selection.trained:
        announce("The rewards are computed anew. An edited dpo.py, or a run in 4 bits, may have logged others.")
    if rule.uses_reference and not options.against:
        announce("For reward_accuracy and reward_margin, name the reference as --against.")
    return rule


def _is_same_model(first: str | None, second: str | None) -> bool:
    first, second = name_adapter(first), name_adapter(second)  # a run records an adapter from the Hub by its name
    return bool(first and second) and Path(str(first)).expanduser().resolve() == Path(str(second)).resolve()


def _describe_other(options: EvaluateOptions, trained: dict[str, Any]) -> ServingOptions:
    """Return the options that load --against. A model that the run loaded is loaded as it was there."""
    name, revision, base, overrides = options.against or "", None, None, options.config_overrides
    if _is_same_model(name, options.find_base()):
        revision = options.revision
    if _is_same_model(name, trained.get("init_adapter")):
        base = options.base_model  # the run may have put it on another base than the one that it names
        if not base and Path(trained["model_name_or_path"]).is_dir():
            base = trained["model_name_or_path"]
    commit_options = {
        "model_name_or_path": "revision",
        "init_adapter": "revision",
        "ref_model_name_or_path": "ref_revision",
    }
    for model_option, commit_option in commit_options.items():
        if _is_same_model(name, trained.get(model_option)):
            revision = revision or trained.get(commit_option)
            overrides = trained.get("config_overrides", {}) | overrides
    path = Path(name).expanduser()
    is_bare = (path / "config.json").exists() and not (path / "tokenizer_config.json").exists()
    return ServingOptions(
        model_name_or_path=name,
        base_model=base,
        revision=options.against_revision or revision,
        trust_remote_code=options.trust_remote_code,
        config_overrides=overrides,
        dtype=options.dtype,
        tokenizer_path=options.find_tokenizer() if is_bare else None,
    )


def _say_if_unrounded(loading: ServingOptions, trained: dict[str, Any], config: Any) -> None:
    """An adapter has its base rounded only if it records that, which those of earlier releases do not."""
    is_recorded = "load_in_4bit" in read_adapter_record(loading.model_name_or_path)
    is_rounded = is_recorded or hasattr(config, "quantization_config")
    if trained.get("load_in_4bit") and loading.find_base() and not is_rounded:
        announce(
            f"The run's base was in 4 bits. Under {loading.model_name_or_path} it is whole, so the figures are not "
            "those that the run logged."
        )


def _make_rival(
    other: ServingOptions, config: Any, rows: Rows, rule: RewardRule | None, password: str | None
) -> Candidate:
    """Return --against with its rows. The reference of a run on preferences is made what it was in that run."""
    trained, tokenizer = rows.selection.trained, load_served_tokenizer(other)
    rival = Candidate(other, _fit_rows(rows, other.model_name_or_path, tokenizer, password))
    if not (rule and trained):
        return rival
    reference, _ = find_reference(trained)
    if not _is_same_model(other.model_name_or_path, reference):
        if rule.uses_reference:
            announce(f"These rewards are not measured from the run's own reference, which is {reference}.")
        return rival
    _say_if_unrounded(other, trained, config)
    if other.find_base():  # an adapter brings its own rounding and token rows
        return rival
    new_token_ids = set(rows.chat_format.tokenizer.get_vocab().values()) - set(tokenizer.get_vocab().values())
    return dataclasses.replace(
        rival,
        new_token_ids=sorted(new_token_ids),
        rounds_to_4bit=trained["load_in_4bit"] and not hasattr(config, "quantization_config"),
        rounds_experts=trained.get("quantize_experts", False),
    )


def _fit_rows(rows: Rows, name: str, theirs: Any, password: str | None) -> Rows:
    """A base gets the very tokens that its fine-tune gets. A model with another vocabulary gets its own."""
    ours = rows.chat_format.tokenizer
    if theirs.get_vocab().items() <= ours.get_vocab().items():
        if theirs.chat_template != ours.chat_template:
            announce(f"Both models get the first one's chat template, which is not that of {name}.")
        return rows
    compared = "the pairs' accuracy and " if rows.are_preferences else ""
    announce(f"{name} has other tokens, so only {compared}the replies of --max_new_tokens are compared.")
    chat_format = make_chat_format(theirs, rows.selection.options, takes_weights=True)
    return Rows(rows.selection, rows.selection.choose_format(chat_format, password), password)


def _keep_shared(numbers: Indices, rival: Candidate) -> Indices:
    """Other tokens may make --max_length drop other rows."""
    is_shared = np.isin(numbers, rival.rows.numbers)
    if not is_shared.any():
        raise UserError("No row is left in the tokens of both models. Raise --max_length.")
    if not is_shared.all():
        name = rival.loading.model_name_or_path
        announce(f"{np.count_nonzero(~is_shared):,} rows are left out, since {name} lacks them.")
    return numbers[is_shared]


def _measure(candidate: Candidate, numbers: Indices, options: EvaluateOptions, world: World) -> Result:
    """Load a model, and let it go again before the next."""
    name, rows = name_adapter(candidate.loading.model_name_or_path), candidate.rows
    announce(f"Evaluating {name}.")
    dataset = rows.take(numbers)
    model, packing = load_candidate(candidate, dataset, options.micro_batch_tokens, options.cache_dir, world)
    result = score_rows(name, model, packing, dataset, numbers, Recall(options.verbatim_tokens))
    if rows.are_preferences:
        add_rankings(result)
    if options.max_new_tokens and not result.counts["num_labels"]:
        announce("Every reply is rated as bad, so there is none to match a generated one with.")
    elif options.max_new_tokens:
        sizes = {"batch_size": options.batch_size, "micro_batch_tokens": packing.micro_batch_tokens}
        sampler = Sampler(model, rows.chat_format, options.max_new_tokens, temperature=0, **sizes)
        add_matches(result, sampler, rows.take_chosen(numbers), numbers)
    return result


def _write_rows(output: Path, rows: list[dict[str, Any]], password: str | None) -> None:
    text = "".join(json.dumps(make_finite(row), ensure_ascii=False) + "\n" for row in rows)
    content = text.encode(errors="backslashreplace")  # a file's name need not be UTF-8
    if output.suffix == ".age":
        content = encrypt_bytes(content, password or "")
    with explain_os_errors(str(output), "write"):
        write_atomically(output, content)
    announce(f"Wrote each row's results to {output}.")
