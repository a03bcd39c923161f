"""The draft methods, by the names that --method takes."""

from shardtune.drafts.method import Method
from shardtune.drafts.methods.dflash import DFlash, Domino
from shardtune.drafts.methods.dflash_lora import DFlashLora
from shardtune.drafts.methods.eagle import Eagle
from shardtune.drafts.methods.eagle3 import Eagle3
from shardtune.drafts.methods.medusa import Medusa
from shardtune.drafts.methods.standalone import Standalone

METHODS: dict[str, type[Method]] = {
    "standalone": Standalone,
    "eagle3": Eagle3,
    "dflash": DFlash,
    "eagle": Eagle,
    "medusa": Medusa,
    "domino": Domino,
    "dflash_lora": DFlashLora,
}
