"""Tell from a file's name what format it has, and which of a folder's or an archive's files are data."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from shardtune.errors import UserError
from shardtune.files.faults import notify
from shardtune.files.spellings import invert

FORMATS = invert({
    "json": ".jsonl .ndjson .json",
    "csv": ".csv",
    "tsv": ".tsv .tab",
    "text": ".txt .text .md",
    "arrow": ".parquet .arrow",
    "excel": ".xlsx .xlsm",
})  # fmt: skip
WRAPPERS = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zip", ".age", ".enc")
_IMAGE_NAME = re.compile(r"(?i)\.(jpe?g|jfif|jp2|png|webp|gif|bmp|tiff?|p[bgp]m|avif|hei[cf])(\.age)?$")
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation)(\.(md|txt|rst|cff))?|.*\.license"
    r"|dataset_infos?\.json|thumbs\.db|desktop\.ini|_success"
)
# An app's export: the name of a file that shows it to be one, and the names of the app's data that are no chats.
_EXPORTS = (
    (  # ChatGPT and Claude
        r"conversations(-\d+)?\.json",
        r"(users?|user_settings|projects|memories|message_feedback|model_comparisons|shared_conversations|group_chats"
        r"|shopping|sora|export_manifest)\.json",
    ),
    (  # Slack
        r"\d{4}-\d\d-\d\d\.json",
        r"(channels|users|groups|dms|mpims|integration_logs|canvases|file_conversations|huddle_transcripts|lists)\.json",
    ),
    (r"messages\.json", r"(group|user)_info\.json"),  # Google Chat
    (r"result\.json|message_\d+\.json|_chat\.txt|whatsapp.*\.txt", ""),  # Telegram, Meta and WhatsApp
)
_ATTACHMENT = re.compile(r".*\.(html|jpe?g|png|gif|webp|tgs|mp[34]|m4a|webm|ogg|opus|wav|pdf|vcf|vcard|dat)")


def split_name(path: str) -> tuple[str, str | None]:
    """Return a file's stem and format: 'a/val.jsonl.gz.age' gives ('val', 'json')."""
    name = PurePosixPath(PurePosixPath(path).name)
    while name.suffix.lower() in WRAPPERS:
        name = PurePosixPath(name.stem)
    kind = FORMATS.get(name.suffix.lower())
    return name.stem if kind else name.name, kind


def is_data_name(path: str) -> bool:
    return split_name(path)[1] is not None or path.lower().endswith(WRAPPERS)


def is_image_name(path: str) -> bool:
    return _IMAGE_NAME.search(path) is not None


def _is_hidden(path: str) -> bool:
    return any(part.startswith((".", "~$", "__MACOSX")) and part != ".." for part in PurePosixPath(path).parts)


def is_paperwork(path: str) -> bool:
    """Return whether this is a README, a licence or another file that accompanies data."""
    return _PAPERWORK.fullmatch(_name_plainly(path)) is not None


def _name_plainly(path: str) -> str:
    """`encrypt FOLDER` adds .age to every file, also to those that are no data."""
    return PurePosixPath(path).name.lower().removesuffix(".age")


def drop_paperwork(paths: list[str], where: str, protected: bool = False) -> list[str]:
    """Among text files a README may be meant as one of them, so there a note names it."""
    kept = [path for path in paths if not is_paperwork(path)]
    if any(split_name(path)[1] == "text" for path in kept):
        texts = [path for path in paths if is_paperwork(path) and split_name(path)[1] == "text"]
        _note_skipped(texts, where, "paperwork. To train on such a file, name it as a source of its own", protected)
    return kept


def _drop_app_files(paths: list[str], where: str, protected: bool) -> list[str]:
    """An app's export holds attachments and the account's settings beside the chats."""
    names = {path: _name_plainly(path) for path in paths}
    for sign, others in _EXPORTS:
        if any(re.fullmatch(sign, name) for name in names.values()):
            extra = [path for path, name in names.items() if re.fullmatch(others, name) or _ATTACHMENT.fullmatch(name)]
            _note_skipped(extra, where, "an app's attachments and settings", protected)
            return sort_naturally(names.keys() - extra)
    return paths


def _note_skipped(paths: list[str], where: str, kind: str, protected: bool) -> None:
    if not paths:
        return
    shown = "some files" if protected else ", ".join(map(repr, paths[:5]))
    if len(paths) > 5 and not protected:
        shown += f" and {len(paths) - 5:,} more"
    notify(f"{where}: skipped {shown} as {kind}.")


def sort_naturally(paths: Iterable[str]) -> list[str]:
    """Sort part2 before part10, the same in every locale."""
    return sorted(paths, key=lambda path: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path), path))


def pick_data_files(paths: Iterable[str], where: str, protected: bool = False) -> list[str]:
    """Choose among a folder's or archive's files. Hidden files, paperwork, images and an app's extras are skipped."""
    visible = sort_naturally(path for path in paths if not _is_hidden(path))
    picked = _drop_app_files(drop_paperwork(visible, where, protected), where, protected)
    rest = [path for path in picked if not is_image_name(path)]
    if len(rest) < len(picked) and any(split_name(path)[1] != "text" for path in rest):  # a plain text names none
        notify(f"{where}: its {len(picked) - len(rest):,} images are used only where a row names them.")
        picked = rest
    if not picked:
        raise UserError(f"{where} holds no data files. Point at a file, or at a folder or archive that holds some.")
    for path in picked:
        if is_image_name(path):
            raise UserError(f"{where} holds images, and no rows that name them. Add a JSONL, CSV or Parquet file.")
        if len(picked) > 1 and not is_data_name(path):
            raise UserError(
                f"{where} holds {'a file' if protected else path} that is of no known format. "
                "Take it out, or choose among unpacked files with a glob such as 'data/*.jsonl'."
            )
    return picked
