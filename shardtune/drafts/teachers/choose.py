"""Find a run's teacher from its options and data, and refuse what that teacher cannot do."""

import re
from pathlib import Path

from shardtune.data import frozen
from shardtune.data.load import list_sources
from shardtune.data.tokenizer import ChatFormat
from shardtune.drafts.options import DraftOptions
from shardtune.drafts.teachers.dump import Dumps, list_dumps
from shardtune.drafts.teachers.extracted import Extractor
from shardtune.drafts.teachers.provider import NO_ADAPTER, StateProvider
from shardtune.drafts.teachers.served import Producers
from shardtune.drafts.teachers.sparse import SparseFormat, SparseRows, is_sparse
from shardtune.errors import UserError
from shardtune.files.vault import list_encrypted_models
from shardtune.model.load import load_config
from shardtune.world import World


def choose_teacher(
    options: DraftOptions, chat_format: ChatFormat, password: str | None, world: World
) -> tuple[StateProvider | None, ChatFormat]:
    """Return what stands in for the target's layers, if anything does, and the format of the rows."""
    files = list_sources(options)
    dumps = list_dumps(options.train_dataset + options.eval_dataset)
    is_frozen = (Path(options.train_dataset[0]).expanduser() / frozen.MANIFEST).exists()
    has_policies = not is_frozen and is_sparse(files[0], options, password)
    if options.teacher_dir or options.teacher_url:
        _check_producers(options, bool(dumps) or has_policies, any(file.protected for file in files))
    provider: StateProvider
    if options.teacher_url:
        if not re.match(r"https?://\S+$", options.teacher_url):
            raise UserError("--teacher_url takes the address of a vLLM server, such as http://localhost:8000.")
        provider = Extractor(options.teacher_url, options.teacher_timeout_seconds, world)
    elif options.teacher_dir:
        shared = Path(options.teacher_dir).expanduser()
        provider = Producers(shared, options.teacher_timeout_seconds, options.dry_run, world)
    elif dumps:
        provider = found = Dumps(dumps)
        if found.policy:
            _check_filter(found.policy, options)
    elif has_policies:
        if options.streaming:
            raise UserError("A sparse teacher's rows are held in memory, so they cannot be streamed. Drop --streaming.")
        size = load_config(options.for_base()).get_text_config().vocab_size
        fields = (chat_format.tokenizer, chat_format.text, chat_format.added_token_ids, chat_format.template)
        chat_format = SparseFormat(*fields, size)
        provider = rows = SparseRows(files, chat_format, options, password)
        # Top-p may have shortened every list, unless they are padded to one length.
        if len(rows.widths) == 1 or max(rows.widths, default=0) > options.top_k:
            _check_filter({"top_k": max(rows.widths)}, options)
    else:
        return None, chat_format
    _check_method(provider.kind, options)
    return provider, chat_format


def _check_producers(options: DraftOptions, data_has_states: bool, is_protected: bool) -> None:
    if options.teacher_dir and options.teacher_url:
        raise UserError("--teacher_dir and --teacher_url are two sources of the same states. Drop one of them.")
    flag = "--teacher_dir" if options.teacher_dir else "--teacher_url"
    if data_has_states:
        raise UserError(f"{flag} asks producers for what the data already holds. Drop it.")
    if is_protected:
        raise UserError(f"{flag} would leave protected tokens on a disk, in the clear. Drop it to run online.")
    if list_encrypted_models(options):
        raise UserError(f"{flag} would leave an encrypted model's states on a disk, in the clear. Drop it.")


def _check_filter(policy: dict[str, float], options: DraftOptions) -> None:
    wanted = {"top_k": options.top_k, "top_p": options.top_p, "temperature": 1.0}
    for name, value in policy.items():
        if value != wanted[name] and not options.allow_other_top_k:
            fix = "Dump again" if name == "temperature" else f"Set --{name} {value}"
            raise UserError(f"The teacher's {name} is {value}, not {wanted[name]}. {fix}, or add --allow_other_top_k.")


def _check_method(kind: str, options: DraftOptions) -> None:
    if options.lora:
        raise UserError("This run trains an adapter on the target, so it needs the whole target. Train it online.")
    if kind not in options.method_class.teachers:
        raise UserError(
            f"--method {options.method} reads the target's states, which a sparse teacher lacks. Dump those."
        )
    if kind == "sparse" and "soft_ce" in options.loss_weights:
        raise UserError("soft_ce needs the teacher's full logits, which a sparse one lacks. Use --losses tvd.")
    if options.find_base():
        raise UserError(NO_ADAPTER)
