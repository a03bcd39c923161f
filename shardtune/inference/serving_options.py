"""The options that name a model, or an adapter on its base, to run."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, ClassVar, Self

from shardtune.errors import BAD_JSON, UserError, explain_errors
from shardtune.options.model import LoadOptions, read_adapter_record
from shardtune.options.parse import option


@dataclasses.dataclass(kw_only=True)
class ServingOptions(LoadOptions):
    takes_adapter: ClassVar = True

    tokenizer_path: str | None = option(None, "a tokenizer's folder or Hub name (default: the model's)")
    base_model: str | None = option(None, "an adapter's base, if it is no longer where the adapter says")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.revision and not self.base_model:  # an adapter goes with the commit that it was trained on
            self.revision = self._read_adapter_config().get("revision")
        recorded = read_adapter_record(self.model_name_or_path).get("config_overrides", {})
        self.config_overrides = recorded | self.config_overrides

    def _read_adapter_config(self) -> dict[str, Any]:
        path = Path(self.model_name_or_path) / "adapter_config.json"
        with explain_errors(f"{path} is damaged", "Copy the adapter again.", BAD_JSON):
            return json.loads(path.read_text()) if path.exists() else {}

    def find_base(self) -> str | None:
        """Return the base model's path, or None if the model is no adapter."""
        config = self._read_adapter_config()
        return self.base_model or config.get("base_model_name_or_path") if config else None

    def for_base(self) -> Self:
        """Return the options that load an adapter's base, or else the model itself."""
        return self.replace(model_name_or_path=os.path.expanduser(self.find_base() or self.model_name_or_path))

    def find_tokenizer(self) -> str:
        has_own = (Path(self.model_name_or_path) / "tokenizer_config.json").exists()
        return self.tokenizer_path or (None if has_own else self.find_base()) or self.model_name_or_path

    def check(self) -> None:
        super().check()
        if self._read_adapter_config() and not self.find_base():
            raise UserError(f"The adapter {self.model_name_or_path} does not name its base. Give it as --base_model.")
