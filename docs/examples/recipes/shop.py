"""What api.py and billing.py share."""

import dataclasses
import os
from pathlib import Path

import kvlog

HOME = Path(os.environ.get("SHOP_HOME", "shop-data"))
LOCATION = os.environ.get("SHOP_LOCATION", str(HOME / "logs"))
PARTITIONS = 8  # both programs give this number, so either may start first


@dataclasses.dataclass
class Order:
    customer: str
    cents: int


CODEC = kvlog.JsonCodec(Order)
