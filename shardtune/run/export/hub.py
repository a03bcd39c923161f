"""--push_to_hub: prove before step 1 that the upload will be allowed, and upload the export after the last."""

import glob
import shlex

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from shardtune.errors import UserError, summarise
from shardtune.run.folder import OutputFolder
from shardtune.run.published import list_files
from shardtune.world import announce

# An earlier upload's files, which loaders would take in place of the new ones. The repository's history keeps them.
_REPLACED = [
    "model.safetensors*", "model-*.safetensors", "adapter_model.safetensors", "adapter_config.json", "config.json",
    "generation_config.json", "chat_template.j*", "added_tokens.json", "special_tokens_map.json", "tekken.json",
    "scorer.json", "draft.json", "Modelfile",
]  # fmt: skip


def check_hub(name: str, is_private: bool, is_dry_run: bool) -> None:
    """Create the repository, on rank 0. A Hub that is down must not keep a requeued job from training."""
    if not huggingface_hub.get_token():
        raise UserError("--push_to_hub needs a login. Run `hf auth login`, or set HF_TOKEN to a token that may write.")
    try:
        if is_dry_run:
            return announce(f"The Hub knows you as {huggingface_hub.whoami()['name']}. A dry run uploads nothing.")
        name = _claim(name, is_private)
        announce(f"The result will be uploaded to {name}.")
    except UserError:
        raise
    except Exception as error:
        is_refusal = isinstance(error, HfHubHTTPError) and error.response.status_code in (400, 401, 402, 403, 404)
        if is_refusal or isinstance(error, OfflineModeIsEnabled | HFValidationError):
            raise UserError(
                f"Cannot upload to {name} ({summarise(error)}). Check --hub_model_id, and that `hf auth whoami` "
                "names an account whose token may write there."
            ) from None
        announce(f"warning: the Hub does not answer ({summarise(error)}). The upload is still tried at the end.")


def push_to_hub(folder: OutputFolder, name: str, is_private: bool) -> None:
    """Upload the files that the result was published with, on rank 0. Whatever else lies among them stays here."""
    patterns = [glob.escape(file) for file in sorted({*list_files(folder.final), "README.md"})]
    try:
        name = _claim(name, is_private)
        commit = huggingface_hub.upload_folder(
            repo_id=name,
            folder_path=folder.final,
            allow_patterns=patterns,
            delete_patterns=_REPLACED,
            commit_message=f"Upload run {folder.run_config['run_id']} of shardtune",
        )
    except UserError as error:
        raise UserError(f"{folder.final} is saved, but was not uploaded. {error}") from None
    except Exception as error:
        retry = ["hf", "upload", name, str(folder.final), "."]
        if is_private:
            retry.append("--private")
        retry += [f"--include={pattern}" for pattern in patterns] + [f"--delete={pattern}" for pattern in _REPLACED]
        raise UserError(
            f"{folder.final} is saved, but its upload failed ({summarise(error)}). Try: {shlex.join(retry)}"
        ) from None
    folder.is_uploaded = True
    announce(f"Uploaded {folder.final}: {commit.commit_url}")


def name_repository(hub_model_id: str | None, folder: OutputFolder) -> str:
    return hub_model_id or folder.path.resolve().name


def _claim(name: str, is_private: bool) -> str:
    """Return the repository's full name, once it exists, may be written to, and is as private as was asked."""
    name = huggingface_hub.create_repo(name, private=is_private, exist_ok=True).repo_id
    huggingface_hub.auth_check(name, write=True)
    if is_private and not huggingface_hub.model_info(name).private:
        raise UserError(f"{name} is public. Choose another --hub_model_id, or give --hub_private_repo false.")
    return name
